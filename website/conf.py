"""Sphinx's settings. `python -m website` lays out the sources and runs Sphinx with them."""

from website.sources import source_link

project = html_title = "Compression recipes"
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.linkcode",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "website.extension",
]
source_suffix = {".rst": "restructuredtext", ".md": "myst-nb", ".ipynb": "myst-nb", ".py": "myst-nb"}

# Markdown is read as a code host and JupyterLab read it: they allow a skipped heading level, and `...` in JSON.
myst_enable_extensions = ["dollarmath", "html_image"]
myst_dmath_double_inline = True
myst_dmath_allow_labels = False
myst_heading_anchors = 6
smartquotes_action = "D"  # dashes only
highlight_language = "text"
suppress_warnings = ["myst.header", "misc.highlighting_failure"]

nb_execution_mode = "off"
nb_merge_streams = True
nb_render_image_options = {"alt": "The plot that the code above draws"}

autodoc_default_options = {"members": True, "show-inheritance": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
linkcode_resolve = source_link
python_maximum_signature_line_length = 90
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_theme_options = {
    "light_css_variables": {
        "color-brand-primary": "#17629b",
        "color-brand-content": "#17629b",
        "color-brand-visited": "#17629b",
        "color-api-name": "var(--color-brand-primary)",
        "color-api-pre-name": "var(--color-foreground-secondary)",
        "code-font-size": "0.75rem",
        "color-accent": "#b35300",
        "color-exercise": "#24792a",
    },
    "dark_css_variables": {
        "color-brand-primary": "#74b9ec",
        "color-brand-content": "#74b9ec",
        "color-brand-visited": "#74b9ec",
        "color-accent": "#ffab5e",
        "color-exercise": "#74cf7a",
    },
}
pygments_style = "a11y-light"
pygments_dark_style = "github-dark"
templates_path = ["templates"]
html_static_path = ["static"]
html_css_files = ["katex/katex.min.css", "site.css"]
html_js_files = ["site.js"]
html_favicon = html_logo = "static/logo.svg"
html_math_renderer = "katex"
html_copy_source = False
html_use_index = False
html_show_copyright = False
copybutton_selector = "div:not(.output) > div.highlight > pre"
