endpoints:
  local: {kind: ollama, url: "http://127.0.0.1:11434"}
models:   # prices are in USD per million tokens
  - {model: "qwen3:4b@local", tier: light, price: {input: 0.1, output: 0.3}}
  - {model: "qwen3:32b@local", tier: heavy, price: {input: 2, output: 6}}
templates:
  large:
    enable_cache: false
    enable_graphrag: false
    experts:
      general:
        models: [{model: "qwen3:32b"}]
  small-first:
    enable_cache: false
    enable_graphrag: false
    experts:
      general:
        models: [{model: "qwen3:4b", role: primary}, {model: "qwen3:32b", role: fallback}]
