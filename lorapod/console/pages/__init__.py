"""The console's pages, one to a module. Each has a `router`, and a template, script and style sheet of its name.

A GET of a page's address returns the whole page. All other routes return an `Update`, which static/console.js applies.
"""
