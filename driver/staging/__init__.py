"""Takes code and files to another machine, for others' Ray clusters and for the launchers."""
