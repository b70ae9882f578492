"""Builds the course, the manual and the API reference into a static site. docs/site.md describes it."""
