site_name: conjmc
site_description: Exact posteriors for ordinary PyMC models
site_dir: build/site
use_directory_urls: false # so that the pages open from the folder
theme:
  name: mkdocs
  color_mode: auto
  user_color_mode_toggle: true
  highlightjs: false
extra_css: [style.css]
exclude_docs: |
  /templates/
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - Start: index.md
  - Your data: data.md
  - Routes:
      - What is detected: detection.md
      - Partly conjugate models: partly-conjugate.md
      - Several modes: modes.md
      - Factor models and Student-t noise: gibbs.md
  - Results:
      - Sampling and the posterior: posterior.md
      - Updating, merging and saving: updating.md
      - A new arm or segment: extending.md
      - A posterior as a prior: as-prior.md
      - Decisions: decisions.md
      - Plots: plots.md
      - Validation: validation.md
  - Models:
      - Textbook models: models.md
      - Latent models: latent-models.md
      - Categorical PCA: categorical-pca.md
  - API: api.md
  - Project:
      - Benchmarks: benchmarks.md
      - Differential testing: differential-testing.md
      - Architecture: architecture.md
markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
      pygments_style: github-dark
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      custom_templates: docs/templates
      handlers:
        python:
          paths: [build/as-shipped]
          options:
            docstring_style: numpy
            docstring_options:
              warn_unknown_params: false # the builders describe the keys of `**options`
            docstring_section_style: list
            show_root_heading: true
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            show_signature_annotations: true
            line_length: 90
            members_order: source
            heading_level: 3
            filters: ["!^_", "^__getitem__$"]
