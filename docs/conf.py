"""Settings of the manual's site. architecture.md has the command that builds it.

The source folder is the checkout itself, so that a link between the README, the pages and the
notebooks is the same on the site as on a repository page.
"""

from importlib import metadata
from pathlib import Path

project = "gpusvm"
release = metadata.version(project)

extensions = [
    "myst_nb",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_external_toc",  # keeps the table of contents out of the Markdown
]
include_patterns = ["README.md", "CHANGELOG.md", "docs/**", "examples/**"]
exclude_patterns = ["docs/templates", "**/.ipynb_checkpoints"]
external_toc_path = "docs/contents.yml"
suppress_warnings = [
    "etoc.toctree",  # autosummary adds the API's pages to the contents itself
    "ref.term",  # inherited docstrings point into scikit-learn's glossary
]
smartquotes = False  # a quoted option must paste into code

myst_heading_anchors = 4

nb_execution_mode = "force"
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_timeout = 600
nb_output_stderr = "error"

templates_path = [str(Path(__file__).with_name("templates"))]
# Some file systems would take its page for that of the function accel.report.
autosummary_filename_map = {"gpusvm.accel.Report": "gpusvm.accel.Report-class"}
default_role = "py:obj"
autodoc_typehints = "none"  # the docstrings give the types in words
numpydoc_show_class_members = False

html_theme = "furo"
html_show_copyright = False
html_copy_source = False
