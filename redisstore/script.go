package redisstore

import (
	"embed"
	"fmt"
	"math"
	"strings"
	"time"
	"unicode"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/store"
)

// The sizes of the script's records, in bytes.
const (
	replyHeaderSize   = 10
	decisionCountSize = 2
	stateSize         = 40
	resultSize        = 1 + stateSize
)

// checkFormat encodes a check: the index of the next check's key minus that of its own,
// then Mode, Kind, cost, Capacity, Period, Rate, Resolution, WindowOffset and MaxDelay.
const checkFormat = "hBBddddddd"

// noNextKey is the key index delta of the last check of a group. It exceeds any real delta.
const noNextKey = math.MaxInt16

// The flag bits of a result.
const (
	flagWithinLimit = 1
	flagCharged     = 2
	flagFull        = 4 // the decision was not applied, and the state is meaningless
)

// maxClockSkew is added to TTLs when Options.Clock is set, since another node's clock
// may be behind.
const maxClockSkew = time.Minute

// maxStall is the largest backward step of Redis's clock for which a counter's times are
// left unchanged. After a larger one its times are shifted, which makes the ChargedAt of
// earlier charges ambiguous.
const maxStall = time.Second

// ttlMultiplier is the ratio of a bucket's TTL to the lifetime of its usage. The TTL is
// capped at the time to refill an empty bucket. Charges within it need no TTL update.
const ttlMultiplier = 8

// ttlSteps is the maximum number of TTL updates of a log per period, so the key expires
// up to period/ttlSteps after its usage. The script infers the current TTL from this
// value, so it is part of the stored format.
const ttlSteps = 16

// scriptConstants are substituted for their names in the scripts, which thereby
// share them with Go and need no variable lookups. Record formats are those of Lua's
// struct library: B is a 1-byte integer, H and h are 2-byte integers, In is an n-byte integer, and d is a double.
var scriptConstants = map[string]any{
	"REQUEST_HEADER": "'<dH'",                      // the caller's time, or 0 to use Redis's; number of minima keys
	"COUNTER_INDEX":  "'<H'",                       // KEYS index of the counter that a minima key belongs to
	"RUN":            "'<HHHH" + checkFormat + "'", // decisions per group; KEYS index of the first group and of the last; stride
	"CHECK":          "'<" + checkFormat + "'",
	"REFUND":         "'<dd'", // amount, time of the charge
	"REPLY_HEADER":   "'<dH'", // now, number of corrupt values
	"DECISION_COUNT": "'<H'",
	"STATE":          "'<ddddd'",    // at, expires, used, extra, ttlExpiry; also the stored value of a string key
	"LOG_ENTRY":      "'<I7I6'",     // time, running total: an element of a log
	"MINIMA_HEADER":  "'<I7I6I7I7'", // the counter's at, used and extra as last written; its last clock shift
	"MINIMUM":        "'<I7I6I7B'",  // end, used, fraction, 1 if exact

	"METER_LABEL":  "'<Hc16c16dHc0'", // KEYS index of the meter; field; start and end of the period; next end; name
	"METER_NAME":   "'<Hc0'",
	"METER_RECORD": "'<c16dd'", // start and end of the period; next end; quota

	"METER_RECORD_SIZE": meterRecordSize, "QUOTA_CODE_OFFSET": quotaCodeOffset,

	"MINIMA_HEADER_SIZE": 7 + 6 + 7 + 7, "MINIMUM_SIZE": 7 + 6 + 7 + 1, "MAX_MINIMA": algorithm.MaxMinima,

	"STATE_SIZE": stateSize, "LOG_ENTRY_SIZE": 7 + 6, "TOTAL_MODULUS": int64(1) << (6 * 8),

	"FLAGS_NONE": formatFlags(0), "FLAGS_FULL": formatFlags(flagFull), "FLAGS_WITHIN_LIMIT": formatFlags(flagWithinLimit),
	"FLAGS_CHARGED": formatFlags(flagCharged), "FLAGS_WITHIN_LIMIT_CHARGED": formatFlags(flagWithinLimit | flagCharged),

	"PEEK": store.Peek, "FORCE": store.Force, "CHARGE_AVAILABLE": store.ChargeAvailable, "RENEW": store.Renew, "CLEAR": store.Clear,

	"RECEIPT_WINDOW": receiptWindow.Milliseconds(), "RECEIPT_TTL": receiptTTL.Milliseconds(),

	"MAX_OPERAND": int64(algorithm.MaxOperand), "MAX_USED": int64(algorithm.MaxUsed), "MAX_LIFETIME": int64(algorithm.MaxLifetime),
	"MAX_CLOCK_SKEW": maxClockSkew.Microseconds(), "TTL_MULTIPLIER": ttlMultiplier, "TTL_STEPS": ttlSteps,
	"MAX_STALL": maxStall.Microseconds(), "CURRENT_WINDOW": int64(store.CurrentWindow),
}

func formatFlags(bits int) string { return fmt.Sprintf(`'\%d'`, bits) }

//go:embed lua
var luaFiles embed.FS

// readLuaFile returns the source of a file in lua/ with its includes expanded, and
// without comments or indentation.
func readLuaFile(name string) string {
	source, err := luaFiles.ReadFile("lua/" + name)
	if err != nil {
		panic(err) // the names are constants
	}
	var result strings.Builder
	for line := range strings.Lines(string(source)) {
		code, comment, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "--")
		result.WriteString(strings.Trim(code, " "))
		if includedName, ok := strings.CutPrefix(comment, " include "); ok {
			result.WriteString(readLuaFile(includedName))
		}
		result.WriteByte('\n')
	}
	return result.String()
}

// expandNames replaces the identifiers in source that are keys of values. A decision waits
// for the first build of its variant, so this avoids regular expressions, which are much slower.
func expandNames(source string, values map[string]any) string {
	isDelimiter := func(r rune) bool { return r != '_' && !unicode.IsLetter(r) && !unicode.IsDigit(r) }
	var result strings.Builder
	for source != "" {
		token := source
		if end := strings.IndexFunc(source, isDelimiter); end >= 0 {
			token = source[:max(end, 1)]
		}
		if value, ok := values[token]; ok {
			fmt.Fprint(&result, value)
		} else {
			result.WriteString(token)
		}
		source = source[len(token):]
	}
	return result.String()
}
