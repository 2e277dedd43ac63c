package checkapi

import (
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"math"
	"strconv"

	"github.com/weir/weir/internal/config/suggest"
	"github.com/weir/weir/internal/frontend/checkapi/jsondecode"
	"github.com/weir/weir/internal/zerocopy"
)

// A jsonReader parses and validates a request body in one pass. Each read method
// consumes at least one token, even if it fails. Errors name the invalid field but
// never its value, which may be a secret.
type jsonReader struct{ *jsondecode.Decoder }

// parseJSON calls readValue to read the top-level value of body. A syntax error anywhere
// in body takes precedence over the error that readValue returns.
func parseJSON(body []byte, readValue func(jsonReader) error) error {
	decoder := jsondecode.NewDecoder(zerocopy.String(body))
	defer decoder.Release()
	err := readValue(jsonReader{decoder})
	if !decoder.Finish() {
		return fmt.Errorf("the body is not valid JSON: %w", describeSyntaxError(body))
	}
	return err
}

// describeSyntaxError returns the syntax error in body. It reads tokens because
// ReadValue uses stack in proportion to the nesting depth.
func describeSyntaxError(body []byte) error {
	d := jsontext.NewDecoder(bytes.NewBuffer(body), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	for {
		_, err := d.ReadToken()
		switch syntaxErr, ok := errors.AsType[*jsontext.SyntacticError](err); {
		case ok:
			return fmt.Errorf("%w, at byte %d", syntaxErr.Err, syntaxErr.ByteOffset+1)
		case err != nil:
			return errors.New("empty input")
		case d.StackDepth() == 0:
			return fmt.Errorf("unexpected data after the top-level value, at byte %d", d.InputOffset())
		}
	}
}

// readObject calls readField for each non-null member of an object. readField must
// consume the value. description names the object in errors.
func (r jsonReader) readObject(description string, readField func(name string) error) error {
	if !r.ConsumeToken('{') {
		r.SkipValue()
		return fmt.Errorf("%s must be an object", description)
	}
	for r.NextMember() {
		if name := r.ReadText(); r.PeekKind() == 'n' {
			r.SkipValue()
		} else if err := readField(name); err != nil {
			return err
		}
	}
	return nil
}

func newUnknownFieldError(name string, knownNames ...string) error {
	return fmt.Errorf("unknown field %.80q; %s", name, suggest.FormatHint(name, knownNames))
}

// readScalar returns a string unquoted, or the source text of a number or a Boolean.
func (r jsonReader) readScalar(namePrefix, name string) (string, error) {
	if kind := r.PeekKind(); kind == '{' || kind == '[' || kind == 'n' {
		r.SkipValue()
		return "", fmt.Errorf("%s%.80s must be a string", namePrefix, name)
	}
	return r.ReadText(), nil
}

func (r jsonReader) readInt(name string, minValue, maxValue float64) (int64, error) {
	if n, err := strconv.ParseFloat(r.ReadRaw(), 64); err == nil && n >= minValue && n <= maxValue && n == math.Trunc(n) {
		return int64(n), nil
	}
	return 0, fmt.Errorf("%s must be an integer from %.0f to %.0f", name, minValue, maxValue)
}

func (r jsonReader) readBool(name string) (bool, error) {
	raw := r.ReadRaw()
	if raw != "true" && raw != "false" {
		return false, fmt.Errorf("%s must be true or false", name)
	}
	return raw == "true", nil
}
