"""Minimising a likelihood plus a penalty."""
