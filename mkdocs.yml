site_name: monai_inv
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - inverse.md
  - moving-from-monai.md
  - batching.md
  - tta.md
  - files.md
  - command-line.md
  - inspecting.md
  - gpu.md
  - coordinates.md
  - trace-format.md
  - writing-a-transform.md
  - api.md
  - performance.md
  - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_missing_types: false
