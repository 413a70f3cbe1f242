"""One file for each law, with the programs that it runs."""
