api: {type: completion, streaming: true}
data:
  type: random
  path: null
  corpus_file_path: null
  input_distribution: {min: 32, max: 32, mean: 32.0, std_dev: 0.0, total_count: 1000,
    type: normal, variance: null, skew: 0.0}
  output_distribution: {min: 8, max: 8, mean: 8.0, std_dev: 0.0, total_count: 1000,
    type: normal, variance: null, skew: 0.0}
  shared_prefix: null
  multimodal: null
  trace: null
  otel_trace_replay: null
  weka_trace_replay: null
  conversation_replay: null
  visionarena: null
  synthetic_agentic: null
  use_chat_template: false
load:
  type: constant
  stages:
  - {rate: 1.0, duration: 4, num_requests: null, concurrency_level: null}
  - {rate: 2.0, duration: 3, num_requests: null, concurrency_level: null}
  base_seed: 1798869192951
report:
  goodput:
    constraints: {ttft: 0.5}
server: {type: vllm, model_name: smol, base_url: 'http://127.0.0.1:18731', ignore_eos: true,
  api_key: null, cert_path: null, key_path: null}
