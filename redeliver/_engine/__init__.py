"""The worker's engine. docs/architecture.md has the picture.

A delivery goes one way: `link` receives it, `admission` examines it, `scheduler` lines it up, an executor runs it, and
`settler` acts on the outcome. One thread for each source, the pump, turns all of these but the executor.
"""
