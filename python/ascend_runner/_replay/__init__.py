"""Recomputing a dump's operators from their own inputs, to name the one that is wrong."""
