# The manual as a site: `make docs`. Its pages are written to be read in the repository too.
site_name: pagewarp
site_dir: build/docs
use_directory_urls: false
exclude_docs: |
  /site/*
  !/site/style.css
hooks: [docs/site/hooks.py]

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # It would come from another host.
extra_css: [site/style.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  # It parses the source without importing it, so it needs neither PyTorch nor the library.
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - Operations: [attention.md, masks.md, sparse.md, moe.md, grouped-mm.md, distributed.md, support.md]
  - Integrations: [flash-attention.md, pytorch.md, transformers.md, engines.md, generate.md]
  - Speed: [performance.md, bench.md]
  - Kernels:
      - ladder.md
      - building-blocks.md
      - design.md
      - design-backward.md
      - design-sparse.md
      - design-grouped.md
      - development.md
  - Reference:
      - reference.md
      - Python: python.md
      - C++, C and device headers: headers/files.html
      - glossary.md
