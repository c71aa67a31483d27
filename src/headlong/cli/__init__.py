"""The `headlong` command. Each subcommand imports the engine inside its `run`, so that `--help` answers at once."""
