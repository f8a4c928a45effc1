"""The `tandem` command, with a file for each verb."""
