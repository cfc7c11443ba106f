# Keep the templates that you need, and the endpoints that they name.
endpoints:
  local: {kind: ollama, url: "http://127.0.0.1:11434"}
  groq: {kind: groq}      # reads GROQ_API_KEY
  gemini: {kind: gemini}  # reads GEMINI_API_KEY
models:
  - {model: "qwen3:4b@local", tier: light}
  # The default context window on Ollama is 32,768 tokens. A larger `context_window` uses more memory.
  - {model: "gemma3:12b@local", context_window: 131072}
  - {model: "qwen3:30b@local", tier: heavy, context_window: 131072}
templates:
  local: local-specialists.yaml
  best: best-quality.yaml
  free: hosted-free.yaml
default_template: local
