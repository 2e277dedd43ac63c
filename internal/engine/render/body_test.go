package render_test

import (
	"encoding/json"
	"testing"

	"github.com/weir/weir/internal/engine/render"
)

func FuzzAppendJSON(f *testing.F) {
	for _, text := range []string{"", "api", `"api";r=9`, `\"\`, "a\"b\n", "é\"", "\xff"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var decoded []string
		encoded := append(render.AppendJSON([]byte("["), text), ']')
		if err := json.Unmarshal(encoded, &decoded); err != nil || len(decoded) != 1 || decoded[0] != string([]rune(text)) {
			t.Errorf("%q was encoded as %s: %v", text, encoded, err)
		}
	})
}
