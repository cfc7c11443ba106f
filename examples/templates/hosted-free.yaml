description: No GPU. Two providers' free plans, each standing in for the other when a limit is reached.
planner_model: openai/gpt-oss-20b@groq
judge_model: gemini-3.1-flash-lite@gemini
# Learning and further rounds would exhaust the daily request quota.
enable_graphrag: false
max_agentic_rounds: 0
experts:
  general: &quick
    models:
      - {model: openai/gpt-oss-20b, endpoint: groq, role: always}
      - {model: gemini-3.1-flash-lite, endpoint: gemini, role: always}
  creative_writing: *quick
  translation: *quick
  math: &thinker
    thinking_mode: true
    models:
      - {model: openai/gpt-oss-120b, endpoint: groq, role: always}
      - {model: gemini-3.1-flash-lite, endpoint: gemini, role: always}
  reasoning: *thinker
  science: *thinker
  code_reviewer: *thinker
  vision: &gemini
    models: [{model: gemini-3.1-flash-lite, endpoint: gemini}]
  long_context: *gemini
