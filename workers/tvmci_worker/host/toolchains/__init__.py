"""Installs toolchains from releases, wheels and git revisions, and keeps them on disk or as images."""
