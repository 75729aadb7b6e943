site_name: anypca
site_description: PCA for NumPy, PyTorch, CuPy and JAX arrays
site_dir: build/site
# With this, and with no web fonts, the site opens from a folder and needs no network.
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
extra_css: [style.css]

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Guide:
      - Fitting and using a model: models.md
      - Accuracy: accuracy.md
      - Tables: tables.md
      - Kernel PCA: kernel.md
      - Deep learning: deep-learning.md
      - Large data: large-data.md
      - Backends: backends.md
      - Coming from scikit-learn: scikit-learn.md
      - Saving: saving.md
  - Recipes:
      - recipes/embeddings.md
      - recipes/activations.md
      - recipes/loss.md
      - recipes/missing-values.md
      - recipes/on-disk.md
      - recipes/control-limits.md
      - recipes/comparing-backends.md
  - Background:
      - How it works: solvers.md
      - Benchmarks: benchmarks.md
  - Reference:
      - All names: api.md
      - Functions: reference/functions.md
      - Classes: reference/classes.md
      - anypca.torch: reference/torch.md
      - anypca.sklearn: reference/sklearn.md
      - anypca.plot: reference/plot.md
      - anypca.bench: reference/bench.md
  - Project:
      - Changelog: changelog.md
      - Contributing: contributing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences:
      custom_fences:
        - name: equation
          class: equation
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false # The source is only read, so no framework is needed.
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_", "!^ops$", "!^extra_repr$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true
