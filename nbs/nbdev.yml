project:
  output-dir: _docs

website:
  title: "minitrain"
  site-url: "/"
  description: "Train small language models on torch and MLX, from notebooks that read as a course"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
