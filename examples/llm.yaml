# yaml-language-server: $schema=../weir.schema.json
#
# An LLM API: request and token rates for each organisation and model family,
# and a monthly budget in money. An estimate is reserved before the model runs,
# and settled from the usage that it reports, streamed or not, in the format of
# OpenAI (Chat Completions and Responses), Anthropic or Gemini. A response
# without usage, such as a Chat Completions stream without
# stream_options.include_usage, is charged the estimate.
#
# The model names, rates and prices are illustrative.

upstream: ${UPSTREAM:-http://localhost:3000}
usage_path: /usage # a client's own spending; operators run "weir usage budget"

attributes:
  organisation:
    from: [headers.X-Api-Key, headers.X-Goog-Api-Key, headers.Authorization]
    lookup: {key-acme-web: acme, key-acme-batch: acme, key-globex: globex}
    show: true
  tier:
    from: organisation
    lookup: {globex: tier-2}
  # All versions of a model share one quota and price. Unknown models share
  # another quota, at the highest price. Gemini has the model in the path.
  family:
    from: [params.model, body.model]
    lowercase: true
    lookup: {"large-*": large, "small-*": small, "*": other}
    show: true

x-endpoints:
  - &openai-and-anthropic [/v1/chat/completions, /v1/responses, /v1/messages]
  - &gemini "/v1beta/models/{model}" # MODEL:generateContent or MODEL:streamGenerateContent

x-estimates:
  - &estimated-input {from: body_bytes, per: 4} # about 4 bytes per token
  - &max-output
    max:
      - body.max_tokens
      - body.max_completion_tokens
      - body.max_output_tokens
      - body.generationConfig.maxOutputTokens
      - body.generation_config.max_output_tokens
    default: 4096

# The tokens that a response reports. In a stream, each field has its last
# value. Anthropic's message_delta has cumulative totals and may omit some, so
# "usage" comes before the "message.usage" of message_start.
x-tokens:
  # OpenAI and Gemini include cache reads and writes in their prompt total.
  - &prompt-cache-reads
    first:
      - response.body.usage.prompt_tokens_details.cached_tokens # Chat Completions
      - response.body.usage.input_tokens_details.cached_tokens # Responses
      - response.body.response.usage.input_tokens_details.cached_tokens # Responses, streamed
      - response.body.usageMetadata.cachedContentTokenCount # Gemini
  - &prompt-cache-writes
    first:
      - response.body.usage.prompt_tokens_details.cache_write_tokens
      - response.body.usage.input_tokens_details.cache_write_tokens
      - response.body.response.usage.input_tokens_details.cache_write_tokens
  - &uncached-input
    - first:
        - response.body.usage.prompt_tokens
        - response.body.usage.input_tokens # Responses and Anthropic
        - response.body.response.usage.input_tokens
        - response.body.message.usage.input_tokens
        - [response.body.usageMetadata.promptTokenCount, response.body.usageMetadata.toolUsePromptTokenCount]
        - &token-count {from: response.body.totalTokens, times: 0} # Gemini's MODEL:countTokens is free
    - {from: [*prompt-cache-reads, *prompt-cache-writes], times: -1}
  # Anthropic reports them apart from input_tokens.
  - &cache-reads
    first:
      - *prompt-cache-reads
      - response.body.usage.cache_read_input_tokens
      - response.body.message.usage.cache_read_input_tokens
  - &cache-writes
    first:
      - *prompt-cache-writes
      - response.body.usage.cache_creation_input_tokens
      - response.body.message.usage.cache_creation_input_tokens
  - &one-hour-cache-writes # a part of cache-writes, with a surcharge
    first:
      - response.body.usage.cache_creation.ephemeral_1h_input_tokens
      - response.body.message.usage.cache_creation.ephemeral_1h_input_tokens
  - &output # only Gemini reports reasoning tokens apart from the output
    first:
      - response.body.usage.completion_tokens
      - response.body.usage.output_tokens
      - response.body.response.usage.output_tokens
      - response.body.message.usage.output_tokens
      - [response.body.usageMetadata.candidatesTokenCount, response.body.usageMetadata.thoughtsTokenCount]
      - *token-count

limits:
  # The upstream may accept a key that is not in the lookup, which has no budget.
  unknown-key:
    unless: {has: organisation}
    rate: 0
    on_exceeded: {status_code: 401}

  # A call that has no price, such as a batch, would bypass the budget.
  unpriced-endpoint:
    when: {method: POST, has: organisation}
    unless:
      - {path: *openai-and-anthropic, exact: true}
      - {path: *gemini, exact: true, has: [body.contents, body.generateContentRequest]}
      - {path: [/v1/messages/count_tokens, /v1/responses/input_tokens], exact: true}
    key: organisation
    rate: 0
    on_exceeded: {status_code: 403}

  requests:
    when: &model-call
      - {method: POST, path: *openai-and-anthropic, exact: true, has: organisation}
      - {method: POST, path: *gemini, exact: true, has: organisation}
    key: [organisation, family]
    rate: {by: tier, tier-2: 1000/min, default: 50/min}

  input-tokens:
    when: *model-call
    key: [organisation, family]
    rate: {by: tier, tier-2: 2_000_000/min, default: 300_000/min}
    count: {except: [4xx, 5xx]} # failed calls are refunded
    headers: true
    cost:
      reserve: *estimated-input
      settle: [*uncached-input, *cache-writes] # cache reads are not counted

  output-tokens:
    when: *model-call
    key: [organisation, family]
    rate:
      by: tier
      tier-2: 900_000/min
      default: {by: family, small: 100_000/min, default: 80_000/min}
    count: {except: [4xx, 5xx]}
    headers: true
    cost: {reserve: *max-output, settle: *output}

  # The unit is a millionth of a dollar, so "times" is the price in dollars per
  # million tokens. The default budgets are $100 and $5,000.
  budget:
    when: *model-call
    key: organisation
    rate: {by: tier, tier-2: "${TIER_2_BUDGET:-5_000_000_000}/month", default: "${BUDGET:-100_000_000}/month"}
    count: {except: [4xx, 5xx]}
    headers: true
    meter: true
    cost:
      by: family
      small:
        reserve: [{from: *estimated-input, times: 0.25}, {from: *max-output, times: 1.25}]
        settle:
          - {from: *uncached-input, times: 0.25}
          - {from: *cache-reads, times: 0.025}
          - {from: *cache-writes, times: 0.3125}
          - {from: *one-hour-cache-writes, times: 0.1875}
          - {from: *output, times: 1.25}
      default:
        reserve: [{from: *estimated-input, times: 3}, {from: *max-output, times: 15}]
        settle:
          - {from: *uncached-input, times: 3}
          - {from: *cache-reads, times: 0.3}
          - {from: *cache-writes, times: 3.75}
          - {from: *one-hour-cache-writes, times: 2.25}
          - {from: *output, times: 15}

tests:
  - name: an organisation's keys, and a family's models, share 50 requests
    steps:
      - &small-request
        request: POST /v1/messages
        headers: {X-Api-Key: key-acme-web}
        body: {model: large-1, max_tokens: 10}
        repeat: 51
        expect: {allowed: 50, refused_by: requests}
      - <<: *small-request
        request: POST /v1/chat/completions
        headers: {Authorization: Bearer key-acme-batch}
        body: {model: LARGE-2, max_tokens: 10}
        expect: {allowed: 0, refused_by: requests}
      - {<<: *small-request, body: {model: small-1, max_tokens: 10}}
      - {<<: *small-request, headers: {X-Api-Key: key-globex}, expect: {allowed: 51}}

  - name: calls in flight reserve their maximum output
    steps:
      - &large-request
        request: POST /v1/messages
        headers: {X-Api-Key: key-acme-web}
        body: {model: large-1, max_tokens: 40000}
        repeat: 3
        in_flight: true
        expect: {allowed: 2, refused_by: output-tokens, retry_after: 30s}
      - <<: *large-request
        request: POST /v1beta/models/small-1:generateContent
        body: {contents: [], generationConfig: {maxOutputTokens: 50000}}

  - name: unused reserved tokens are refunded
    <<: *large-request
    in_flight: false
    repeat: 10
    response: {body: {usage: {input_tokens: 20, output_tokens: 10000}}}
    expect: {allowed: 5, refused_by: output-tokens}

  # 600 × 3 + 400 × 0.3 + 100 × 15 = 3,420
  - name: every format of the same usage costs the same
    steps:
      - &priced-call
        request: POST /v1/chat/completions
        headers: {X-Api-Key: key-acme-web}
        body: {model: large-1}
        response: {body: {usage: {prompt_tokens: 1000, prompt_tokens_details: {cached_tokens: 400}, completion_tokens: 100}}}
        expect: {allowed: 1}
      - <<: *priced-call
        request: POST /v1/responses
        response:
          headers: &stream {Content-Type: text/event-stream}
          body: |
            data: {"type": "response.created", "response": {"usage": null}}

            data: {"type": "response.completed", "response": {"usage":
            data: {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 400}, "output_tokens": 100}}}
      - <<: *priced-call
        request: POST /v1/messages
        response:
          headers: *stream
          body: |
            data: {"message": {"usage": {"input_tokens": 600, "cache_read_input_tokens": 400, "output_tokens": 1}}}

            data: {"usage": {"output_tokens": 60}}

            data: {"usage": {"output_tokens": 100}}
      - &gemini-call
        <<: *priced-call
        request: POST /v1beta/models/large-1:generateContent
        body: {contents: [{parts: [{text: Hello}]}]}
        response:
          body: &gemini-response
            usageMetadata: {promptTokenCount: 1000, cachedContentTokenCount: 400, candidatesTokenCount: 30, thoughtsTokenCount: 70}
      - <<: *gemini-call
        request: POST /v1beta/models/large-1:streamGenerateContent
        response: {body: [{usageMetadata: {promptTokenCount: 1000}}, *gemini-response]}
      - <<: *gemini-call
        request: POST /v1beta/models/large-1:streamGenerateContent?alt=sse
        response:
          headers: *stream
          body: |
            data: {"usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 5}}

            data: {"usageMetadata": {"promptTokenCount": 1000, "cachedContentTokenCount": 400, "candidatesTokenCount": 100}}
      - <<: *gemini-call
        request: POST /v1beta/models/large-1:countTokens
        response: {body: {totalTokens: 1000}}
      - <<: *priced-call # a failed call is free, so its headers show the total of six calls
        response: {status: 500}
        expect:
          headers:
            RateLimit: '"requests";r=42;t=2, "input-tokens";r=296400;t=1, "output-tokens";r=79400;t=1, "budget";r=99979480;t=2678400'

  - name: a spent budget refuses until the next month, and SDKs do not retry
    steps:
      - {<<: *priced-call, response: {body: {usage: {prompt_tokens: 34000000, completion_tokens: 0}}}}
      - {<<: *priced-call, after: 1d, expect: {refused_by: budget, retry_after: 30d, headers: {x-should-retry: "false"}}}
      - {<<: *priced-call, after: 30d}

  - name: input tokens above the estimate are charged beyond the limit
    <<: *small-request
    repeat: 2
    response:
      body: {usage: {input_tokens: 400000, cache_creation_input_tokens: 50000, cache_read_input_tokens: 900000}}
    expect: {allowed: 1, refused_by: input-tokens, retry_after: 31s}

  - name: a failed call is refunded
    <<: *large-request
    in_flight: false
    response: {status: 529}
    expect: {allowed: 3}

  - name: max_tokens above the capacity is refused without Retry-After
    <<: *small-request
    body: {model: large-1, max_tokens: 80001}
    expect: {allowed: 0, refused_by: output-tokens, headers: {Retry-After: ""}}

  - name: a negative max_tokens is rejected with 400
    <<: *small-request
    body: {model: large-1, max_tokens: -5000}
    expect: {allowed: 0, status: 400}

  - name: only endpoints that are priced or free accept a POST
    steps:
      - {<<: *small-request, request: POST /v1/messages/batches, expect: {allowed: 0, status: 403}}
      - {<<: *small-request, request: "POST /v1beta/models/large-1:batchGenerateContent", body: {batch: {}}, expect: {status: 403}}
      - {<<: *small-request, request: POST /v1/messages/count_tokens, expect: {allowed: 51}}

  - name: an unknown API key is refused
    <<: *small-request
    headers: {X-Api-Key: guess}
    expect: {allowed: 0, refused_by: unknown-key, status: 401}
