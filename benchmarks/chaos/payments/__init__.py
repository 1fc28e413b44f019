"""Each payment is sent twice, through killed workers, a killed broker and a killed database."""
