"""Each command's arguments and handler. These modules import nothing heavy, so that `--help` is quick."""
