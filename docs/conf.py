"""Sphinx's settings for the manual. `make docs` builds it."""

import re

import fusedstep

project = "fusedstep"
release = fusedstep.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 4  # so that links to headings are written as they are on GitHub
default_role = "literal"  # for the docstrings' single backticks
smartquotes = False

autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_mock_imports = ["accelerate", "transformers"]  # importing them would take longer than the build
napoleon_custom_sections = ["Reference"]
napoleon_use_ivar = True
maximum_signature_line_length = 200
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"fusedstep {release}"
html_show_copyright = False
html_copy_source = False


def tidy(app, what, name, documented, options, lines):
    """Keeps the lines of an equation apart, and explains the common keywords only under the base class."""
    text = re.sub(r"(?<!:):\n\n(?= {4})", "::\n\n", "\n".join(lines))
    if what == "class" and fusedstep.Optimizer in documented.__mro__[1:]:
        text = re.sub(r"\nKeyword Args:\n( .*\n?)+", "", text)
    lines[:] = text.split("\n")


def setup(app):
    app.connect("autodoc-process-docstring", tidy, priority=400)  # before napoleon's
