# nbs/_quarto.yml links here, so paths are relative to nbs. Build the site with `nbdev-docs`.
project:
  type: website

format:
  html:
    toc: true
    grid:
      sidebar-width: 260px
      body-width: 1100px
      margin-width: 180px
      gutter-width: 1.2rem
    css: docs/site.css
    include-after-body: docs/tables.html
    html-math-method: mathml # the browser draws it, with no script from elsewhere

filters: [docs/readme.lua, docs/title.lua, docs/code.lua]

website:
  page-navigation: true
  navbar:
    background: primary
    search: true
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - { text: Start, href: index.ipynb }
      - { section: The course, expanded: true, contents: "[0-2]*.ipynb" }
      - { section: Electives, expanded: true, contents: "8*.ipynb" }
      - { section: Recipes, expanded: true, contents: "9*.ipynb" }
      - section: The manual
        expanded: true
        contents:
          - docs/training.md
          - docs/finetuning.md
          - docs/data.md
          - docs/models.md
          - docs/monitoring.md
          - docs/checkpoints.md
          - docs/troubleshooting.md
          - docs/scaling.md
          - docs/recipes.md
          - docs/calm.md
          - docs/speed.md
          - docs/limits.md
          - docs/glossary.md
          - docs/options.md
          - docs/api.md
          - docs/architecture.md
          - docs/contributing.md
      - auto: reference

metadata-files: [nbdev.yml]
