# `mkdocs serve` shows the manual in a browser. It needs the `site` extra.
site_name: gpuimpute
site_dir: build/site
strict: true
use_directory_urls: false # The pages then also open from a folder, though search needs a server.
hooks: [docs/site.py]
extra_css: [site.css]
exclude_docs: |
  site.py
  refresh.py
  __pycache__/

nav:
  - Home: index.md
  - Walk-throughs:
      - walkthroughs/survey.md
      - walkthroughs/prediction.md
      - walkthroughs/sensors.md
      - walkthroughs/nightly.md
  - Fill a table:
      - filling.md
      - rules.md
      - series.md
  - Check and analyse:
      - diagnostics.md
      - uncertainty.md
  - Judge a model:
      - accuracy.md
      - models.md
  - Run large jobs:
      - gpu.md
      - large-data.md
      - docker.md
  - Look up:
      - methods.md
      - api.md
      - reference.md
      - command-line.md
      - files.md
      - tables.md
      - stored-models.md
      - benchmarks.md
      - examples.md
  - Contribute:
      - architecture.md
      - kernels.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # No page loads anything from another host.
  features: [content.code.copy, navigation.sections, search.highlight]

markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 2

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            # Constructors and shared parameters are put together on import.
            force_inspection: true
            inherited_members: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
