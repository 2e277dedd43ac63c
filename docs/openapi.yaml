openapi: 3.1.0
info:
  title: Weir decision API
  version: "1"
  description: >-
    Served on --decision-listen. Maximum sizes are 1 MiB of body and 64 KiB of headers.
    A null request field is treated as absent. See integrations.md.
  license: {name: Apache-2.0, identifier: Apache-2.0}
servers:
  - url: http://127.0.0.1:8090
security: [{}, {bearer: []}, {token: []}]
paths:
  /v1/check:
    post:
      operationId: check
      summary: Decide a request, or a batch in order
      requestBody:
        required: true
        content:
          application/json:
            schema:
              oneOf:
                - $ref: "#/components/schemas/Check"
                - {type: array, maxItems: 1000, items: {$ref: "#/components/schemas/Check"}}
      responses:
        "200":
          description: The decision, or one per check for a batch.
          content:
            application/json:
              schema:
                oneOf:
                  - $ref: "#/components/schemas/Answer"
                  - {type: array, items: {$ref: "#/components/schemas/Answer"}}
        default: {$ref: "#/components/responses/Error"}
  /v1/settle:
    post:
      operationId: settle
      summary: Settle a reservation on any node and release its concurrency slots
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [reservation]
              properties:
                reservation: {type: string}
                cost:
                  $ref: "#/components/schemas/Cost"
                  description: The actual cost, for limits with settle. A limit without one keeps its charge.
                status:
                  description: The response status, for limits with count. If omitted, their charges are unchanged.
                  type: integer
                  minimum: 100
                  maximum: 599
      responses:
        "200":
          description: Whether this call settled it. A repeated, expired or unknown reservation changes nothing.
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                required: [settled]
                properties:
                  settled: {type: boolean}
                  reason: {type: string}
        default: {$ref: "#/components/responses/Error"}
  /v1/renew:
    post:
      operationId: renew
      summary: Extend a reservation and its concurrency slots
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Reservation"}
      responses:
        "200":
          description: The replacement reservation.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Reservation"}
        default: {$ref: "#/components/responses/Error"}
  /v1/forward-auth:
    get:
      operationId: forwardAuth
      summary: Decide for Traefik or Caddy (any method)
      parameters: &forwarded
        - {name: X-Forwarded-Method, in: header, schema: {type: string}}
        - {name: X-Forwarded-Host, in: header, schema: {type: string}}
        - {name: X-Forwarded-Uri, in: header, schema: {type: string}, description: Required if a limit depends on the path.}
        - {name: X-Forwarded-For, in: header, schema: {type: string}}
      responses:
        "200": {description: Allowed. Rate limit headers are set.}
        "429": {description: "Refused. The policy can set another status."}
        default: {$ref: "#/components/responses/Error"}
  /v1/auth-request:
    get:
      operationId: authRequest
      summary: Decide for nginx (any method)
      parameters: *forwarded
      responses:
        "200": {description: Allowed. Rate limit headers are set.}
        "403": {description: Refused. The refusal's headers are set.}
        default: {$ref: "#/components/responses/Error"}
  /json:
    post:
      operationId: shouldRateLimit
      summary: Envoy's ShouldRateLimit, compatible with envoyproxy/ratelimit
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, description: An envoy.service.ratelimit.v3.RateLimitRequest in protobuf's JSON.}
      responses:
        "200": {$ref: "#/components/responses/RateLimitResponse"}
        "429": {$ref: "#/components/responses/RateLimitResponse"}
        default: {$ref: "#/components/responses/Error"}
  /healthcheck:
    get:
      operationId: healthcheck
      summary: Health check; returns 500 during shutdown
      security: []
      responses:
        "200":
          description: The node is serving.
          content:
            text/plain:
              schema: {const: OK}
        default: {$ref: "#/components/responses/Error"}
components:
  securitySchemes:
    bearer: {type: http, scheme: bearer, description: Required if WEIR_DECISION_TOKEN is set.}
    token: {type: apiKey, in: header, name: X-Weir-Token, description: "The same token, for when Authorization belongs to the client."}
  responses:
    RateLimitResponse:
      description: 200 for OK, and 429 for OVER_LIMIT.
      content:
        application/json:
          schema: {type: object, description: An envoy.service.ratelimit.v3.RateLimitResponse in protobuf's JSON.}
    Error:
      description: >-
        400 invalid request, 401 missing or invalid token, 405 unsupported method, 409 renewal of a reservation that
        is not open, 413 or 431 too large, 501 limit unsupported over forward-auth, 503 store unavailable or overloaded.
      content:
        application/json:
          schema:
            type: object
            additionalProperties: false
            required: [error, reason]
            properties:
              error: {type: string, description: The status as text.}
              reason: {type: string}
              retry_after_sec: {type: integer}
  schemas:
    Amount: {type: integer, format: int64, minimum: 0, maximum: 1000000000000}
    Cost:
      oneOf:
        - $ref: "#/components/schemas/Amount"
        - description: An amount for each named limit. An unknown name is an error.
          type: object
          maxProperties: 1000
          additionalProperties: {$ref: "#/components/schemas/Amount"}
    Value: {type: [string, number, boolean]}
    Reservation:
      type: object
      additionalProperties: false
      required: [reservation]
      properties:
        reservation: {type: string}
    Check:
      type: object
      additionalProperties: false
      properties:
        request:
          type: object
          additionalProperties: false
          properties:
            method: {type: string}
            host: {type: string}
            path: {type: string, description: "The raw path with any query, or a full URL."}
            ip: {type: string, description: The client's address.}
            headers:
              type: object
              additionalProperties:
                oneOf:
                  - $ref: "#/components/schemas/Value"
                  - {type: array, items: {$ref: "#/components/schemas/Value"}}
            body: {description: "A string is the body's text, and any other value is a JSON body."}
        attributes:
          description: >-
            Values for the policy's attributes. Any other name is an error. For a lookup of records, an object
            is the record, a string is the value to look up, and a name such as account.plan sets one field.
          type: object
          additionalProperties:
            oneOf:
              - $ref: "#/components/schemas/Value"
              - {type: object}
        cost:
          $ref: "#/components/schemas/Cost"
          description: A number replaces the cost of each rate limit, unless that is a constant. An object replaces the costs of the limits that it names.
        dry_run: {type: boolean, description: Charges nothing.}
    Answer:
      type: object
      additionalProperties: false
      required: [allowed, headers, limits]
      properties:
        allowed: {type: boolean}
        retry_after_sec: {type: number, description: Time until the same check would pass. Absent if no wait can help.}
        refused_by: {type: string}
        reason: {type: string, description: "Why the check can never pass or could not be decided."}
        error: {type: string, description: Set for a check in a batch that the store could not decide.}
        status: {type: integer, description: The refusal status for the client.}
        body: {type: string, description: The refusal body for the client.}
        delay_sec: {type: number, description: Time to wait before proceeding with the allowed request.}
        reservation: {type: string, description: "For /v1/settle, within 15 minutes."}
        renew_within_sec: {type: number, description: "Set if the reservation has concurrency slots, which expire unless renewed."}
        request_headers:
          description: >-
            The policy's request_headers, if the check is allowed and is not a dry run. Remove the client's
            copies, and set those that are not empty on the upstream's request. They may be secrets.
          type: object
          additionalProperties: {type: string}
        headers:
          description: The headers for the client's response.
          type: object
          additionalProperties: {type: string}
        limits:
          description: One item per applied rate or concurrency limit.
          type: array
          items:
            type: object
            additionalProperties: false
            required: [name, allowed, limit, used, remaining, reset_after_sec]
            properties:
              name: {type: string}
              quota: {type: string, description: Identifies the rate if the limit has several.}
              allowed: {type: boolean}
              limit: {type: integer, format: int64}
              used: {type: integer, format: int64, description: "Units in use, including reservations. A settlement can take it above limit."}
              remaining: {type: integer, format: int64}
              reset_after_sec: {type: number, description: Time until the limit is fully replenished.}
              shadow: {type: boolean, description: "The limit is in shadow mode, and refuses nothing."}
              banned: {type: boolean}
              degraded: {type: boolean, description: "Decided by on_failure because the store failed."}
