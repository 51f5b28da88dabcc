"""Builds, checks, tests and publishes releases. docs/release.md is the manual."""
