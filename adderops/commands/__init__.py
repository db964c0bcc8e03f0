"""Subcommands of `adderops`. Each imports its optional packages only when it runs."""
