"""One module for each subcommand. Each imports its work lazily, so that `--help` loads no torch."""
