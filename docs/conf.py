"""Build with `sphinx-build -W docs docs/_build`. Nothing here needs a network or a GPU."""

import seqmix

project = "seqmix"
release = seqmix.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "generated"]

myst_heading_anchors = 3

default_role = "literal"  # so that `name` in a docstring is code, as it is in Markdown
autodoc_member_order = "bysource"
autodoc_typehints = "none"

html_theme = "furo"
html_title = f"seqmix {release}"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["tables.css"]
