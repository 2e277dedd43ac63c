package integration

import (
	"compress/gzip"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
)

// A tokenUsage has the disjoint token counts of one call.
type tokenUsage struct{ input, cacheReads, cacheWrites, oneHourCacheWrites, output int64 }

// computePrice returns the price in examples/llm.yaml, in millionths of a dollar.
func (u tokenUsage) computePrice(model string) int64 {
	const scale = 10_000
	prices := tokenUsage{30_000, 3_000, 37_500, 60_000, 150_000}
	if strings.HasPrefix(model, "small-") {
		prices = tokenUsage{2_500, 250, 3_125, 5_000, 12_500}
	}
	total := u.input*prices.input + u.cacheReads*prices.cacheReads + u.cacheWrites*prices.cacheWrites +
		u.oneHourCacheWrites*prices.oneHourCacheWrites + u.output*prices.output
	return (total + scale - 1) / scale
}

// writeModelResponse answers r with the text "Hi" and usage, in the format of r's path. The
// fields follow the type declarations of the SDKs.
func writeModelResponse(w http.ResponseWriter, r *http.Request, usage tokenUsage) {
	var request struct{ Stream bool }
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	document, events := map[string]func(tokenUsage) (string, []string){
		"/v1/chat/completions": formatChatCompletion, "/v1/responses": formatResponse, "/v1/messages": formatMessage,
	}[r.URL.Path](usage)
	if !request.Stream {
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Content-Encoding", "gzip")
		compressor := gzip.NewWriter(w)
		defer compressor.Close()
		fmt.Fprint(compressor, document)
		return
	}
	w.Header().Set("Content-Type", "text/event-stream; charset=utf-8")
	for _, data := range events {
		var event struct{ Type string }
		if json.Unmarshal([]byte(data), &event) == nil && event.Type != "" {
			fmt.Fprintf(w, "event: %s\n", event.Type)
		}
		fmt.Fprintf(w, "data: %s\n\n", data)
		_ = http.NewResponseController(w).Flush()
	}
}

func formatChatCompletion(u tokenUsage) (document string, events []string) {
	prompt := u.input + u.cacheReads + u.cacheWrites
	usage := fmt.Sprintf(`{"prompt_tokens":%d,"prompt_tokens_details":{"cached_tokens":%d,"cache_write_tokens":%d},`+
		`"completion_tokens":%d,"completion_tokens_details":{"reasoning_tokens":5},"total_tokens":%d}`, prompt, u.cacheReads, u.cacheWrites, u.output, prompt+u.output)
	const chunk = `{"id":"chatcmpl-1","object":"chat.completion.chunk","choices":[%s],"usage":%s}`
	return `{"id":"chatcmpl-1","object":"chat.completion","choices":[{"index":0,"message":{"role":"assistant","content":"Hi"},"finish_reason":"stop"}],"usage":` + usage + `}`,
		[]string{
			fmt.Sprintf(chunk, `{"index":0,"delta":{"role":"assistant","content":"Hi"},"finish_reason":null}`, "null"),
			fmt.Sprintf(chunk, `{"index":0,"delta":{},"finish_reason":"stop"}`, "null"),
			fmt.Sprintf(chunk, "", usage),
			"[DONE]",
		}
}

func formatResponse(u tokenUsage) (document string, events []string) {
	prompt := u.input + u.cacheReads + u.cacheWrites
	const item = `{"id":"msg_1","type":"message","role":"assistant","content":[%s]}`
	document = fmt.Sprintf(`{"id":"resp_1","object":"response","status":"completed","output":[`+item+`],"usage":{"input_tokens":%d,`+
		`"input_tokens_details":{"cached_tokens":%d,"cache_write_tokens":%d},"output_tokens":%d,"output_tokens_details":{"reasoning_tokens":5},"total_tokens":%d}}`,
		`{"type":"output_text","text":"Hi","annotations":[]}`, prompt, u.cacheReads, u.cacheWrites, u.output, prompt+u.output)
	return document, []string{
		`{"type":"response.created","sequence_number":0,"response":{"id":"resp_1","object":"response","status":"in_progress","output":[],"usage":null}}`,
		`{"type":"response.output_item.added","sequence_number":1,"output_index":0,"item":` + fmt.Sprintf(item, "") + `}`,
		`{"type":"response.content_part.added","sequence_number":2,"item_id":"msg_1","output_index":0,"content_index":0,"part":{"type":"output_text","text":"","annotations":[]}}`,
		`{"type":"response.output_text.delta","sequence_number":3,"item_id":"msg_1","output_index":0,"content_index":0,"delta":"Hi"}`,
		`{"type":"response.completed","sequence_number":4,"response":` + document + `}`,
	}
}

// formatMessage streams cumulative totals. input_tokens grows after message_start, as it does
// with a server tool, and the cache counts are null or omitted in message_delta.
func formatMessage(u tokenUsage) (document string, events []string) {
	formatDocument := func(content string, input, output int64) string {
		return fmt.Sprintf(`{"id":"msg_1","type":"message","role":"assistant","content":[%s],"usage":{"input_tokens":%d,"output_tokens":%d,`+
			`"cache_read_input_tokens":%d,"cache_creation_input_tokens":%d,"cache_creation":{"ephemeral_5m_input_tokens":%d,"ephemeral_1h_input_tokens":%d}}}`,
			content, input, output, u.cacheReads, u.cacheWrites+u.oneHourCacheWrites, u.cacheWrites, u.oneHourCacheWrites)
	}
	return formatDocument(`{"type":"text","text":"Hi"}`, u.input, u.output), []string{
		`{"type":"message_start","message":` + formatDocument("", u.input/2, 1) + `}`,
		`{"type":"content_block_start","index":0,"content_block":{"type":"text","text":""}}`,
		`{"type":"ping"}`,
		`{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"Hi"}}`,
		`{"type":"content_block_stop","index":0}`,
		fmt.Sprintf(`{"type":"message_delta","delta":{},"usage":{"output_tokens":%d}}`, u.output/2),
		fmt.Sprintf(`{"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"input_tokens":%d,"cache_read_input_tokens":null,"output_tokens":%d}}`, u.input, u.output),
		`{"type":"message_stop"}`,
	}
}
