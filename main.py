"""The command line, from a checkout. Installed, the same command is `meshloop`."""

from meshloop.cli import main

if __name__ == "__main__":
    main()
