site_name: torchsde-degenerate
site_description: Condition any torchsde SDE on data or rare events, and learn its parameters
site_dir: out/site
use_directory_urls: false # So that the site opens from the disk.
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: "*.py\n__pycache__"
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, torchsde_degenerate]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            extensions: ["docs/hooks.py:SharedEntries"]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - compiling.md
  - Fitting models to data:
      - series.md
      - parameters.md
      - checking.md
      - reporting.md
      - subjects.md
      - exits.md
      - gradients.md
  - Bridges and rare events:
      - conditioning.md
      - paths.md
      - exactness.md
  - Images:
      - restoring.md
      - steering.md
      - diffusers.md
  - The paper's method:
      - targets.md
      - integrations.md
      - paper.md
  - Reference:
      - api.md
      - format.md
      - benchmarks.md
      - inpainting.md
      - comparison.md
      - architecture.md
      - sampler.md
      - changelog.md
