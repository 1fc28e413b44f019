"""Finding Java and Maven, fetching jars, and building small programs against them."""

import functools
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from . import _cache

_POM = """<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>redeliver</groupId><artifactId>testbed</artifactId><version>0</version>
  <properties>
    <maven.compiler.source>17</maven.compiler.source><maven.compiler.target>17</maven.compiler.target>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
  </properties>
  {}
</project>
"""
READY = "testbed: ready"
QUICK_START = (
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
)


@functools.cache
def _jdk() -> Path:
    """The home of a JDK of version 17 or later: the user's if there is one, else conda-forge's."""
    homes = [Path(home)] if (home := os.environ.get("JAVA_HOME")) else []
    if javac := shutil.which("javac"):
        homes.append(Path(javac).resolve().parent.parent)
    for candidate in homes:
        release = candidate / "release"
        version = re.search(r'JAVA_VERSION="(\d+)', release.read_text()) if release.exists() else None
        if version and int(version[1]) >= 17 and (candidate / "bin/javac").exists():
            return candidate
    cure = "install a JDK 17 or later (`apt-get install default-jdk-headless`) and set JAVA_HOME"
    return _cache.conda("openjdk", "17", otherwise=cure) / "lib/jvm"


def java() -> str:
    """The path of the `java` command."""
    return str(_jdk() / "bin/java")


def _maven(project: Path, *arguments: str, purpose: str) -> None:
    mvn = shutil.which("mvn") or _cache.conda("maven", "3", otherwise="run `apt-get install maven`") / "bin/mvn"
    options = " ".join([os.environ.get("MAVEN_OPTS", ""), *QUICK_START])
    # Before 3.9, Maven doesn't lock its local repository.
    with _cache.locked("maven"):
        _cache.run(
            [mvn, "-B", "-q", "-f", project / "pom.xml", *arguments],
            purpose=purpose,
            env={"JAVA_HOME": str(_jdk()), "MAVEN_OPTS": options},
        )


def dependency(coordinates: str, extra: str = "") -> str:
    """A pom's element for "group:artifact:version", where the version may be left to an imported pom."""
    names = ("groupId", "artifactId", "version")
    fields = "".join(f"<{name}>{value}</{name}>" for name, value in zip(names, coordinates.split(":"), strict=False))
    return f"<dependency>{fields}{extra}</dependency>"


def jars(name: str, dependencies: Sequence[str], *, managed_by: str | None = None) -> str:
    """The class path of these `dependency` elements and all that they need."""
    body = f"<dependencies>{''.join(dependencies)}</dependencies>"
    if managed_by:
        imported = dependency(managed_by, "<type>pom</type><scope>import</scope>")
        body += f"<dependencyManagement><dependencies>{imported}</dependencies></dependencyManagement>"

    def copy(path: Path) -> None:
        (path / "pom.xml").write_text(_POM.format(body))
        _maven(
            path,
            "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies",
            "-DincludeScope=runtime",
            "-Dmdep.prependGroupId=true",
            f"-DoutputDirectory={path / 'lib'}",
            purpose=f"fetch {name} with Maven",
        )

    return str(_cache.entry(name, body, copy) / "lib" / "*")


def compiled(sources: Sequence[Path], classpath: str) -> str:
    """Build Java files, once for each content, against a result of `jars`. Returns the class path of both."""
    if not sources:
        raise ValueError("There is nothing to build: give .java files, or a directory that holds some.")

    def build(path: Path) -> None:
        shutil.copy(Path(classpath).parent.parent / "pom.xml", path)
        for number, source in enumerate(sources):
            # Two packages may each have a file of the same name.
            folder = path / "src/main/java" / str(number)
            folder.mkdir(parents=True)
            shutil.copy(source, folder)
        _maven(
            path,
            "org.apache.maven.plugins:maven-compiler-plugin:3.13.0:compile",
            "-Dmaven.compiler.proc=none",
            purpose=f"build {', '.join(source.name for source in sources)}",
        )

    recipe = "\0".join([classpath, *(source.read_text("utf-8") for source in sources)])
    return f"{_cache.entry('program', recipe, build) / 'target/classes'}{os.pathsep}{classpath}"


def launcher(main: str, classpath: str, *, full_jit: bool, flags: Sequence[str]) -> list[str]:
    """The command that runs one of the classes in `java/`, each of which prints READY."""
    classes = compiled([Path(__file__).parent / "java" / f"{main}.java"], classpath)
    speed = () if full_jit else QUICK_START
    return [java(), *speed, "-Djava.net.preferIPv4Stack=true", *flags, "-cp", classes, main]
