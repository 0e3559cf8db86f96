"""Runs the files of a target in a child process, through the very script that is delivered with them."""
