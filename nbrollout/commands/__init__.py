"""One module per subcommand. All are imported for `--help`, so each imports what is heavy only when it runs."""
