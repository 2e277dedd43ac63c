package body

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	brrr "github.com/molecule-man/go-brrr"

	"github.com/weir/weir/internal/memorybudget"
)

const mib = 1 << 20

// An activeHolder is a memorybudget.Holder that is never idle. Evict calls the function.
type activeHolder func()

func (activeHolder) IsIdle() bool    { return false }
func (activeHolder) IsRefused() bool { return false }
func (h activeHolder) Evict()        { h() }

func openAccount(limit int64) (*memorybudget.Budget, *memorybudget.Account) {
	budget := memorybudget.New(limit)
	return budget, budget.OpenAccount(netip.Addr{}, activeHolder(func() {}))
}

func measureAllocatedBytes(run func()) int64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	run()
	runtime.ReadMemStats(&after)
	return int64(after.TotalAlloc - before.TotalAlloc)
}

// generateText returns size random letters, which compress to more than size/2 bytes.
func generateText(size int) string {
	random, text := rand.New(rand.NewPCG(1, 2)), make([]byte, size)
	for i := range text {
		text[i] = 'a' + byte(random.IntN(26))
	}
	return string(text)
}

func TestReadAllReservesItsBuffers(t *testing.T) {
	const size = mib
	for _, length := range []int64{size, -1} {
		for limit, expected := range map[int64]error{size*3/2 + 1: nil, size * 3 / 2: ErrMemoryBudgetExceeded} {
			budget, account := openAccount(limit)
			reservation := memorybudget.Reservation{Account: account}
			content, err := ReadAll(bytes.NewReader(make([]byte, size)), length, size+1, &reservation)
			if reserved := budget.Stats().Reserved; !errors.Is(err, expected) || reserved != int64(cap(content)) || err == nil && len(content) != size {
				t.Errorf("length %d, budget %d: read %d bytes and reserved %d: %v, expected %v", length, limit, len(content), reserved, err, expected)
			}
			reservation.Release()
		}
	}
}

func TestStalledUploadIsEvictedForUploadOfEqualSize(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 256 << 10
		budget := memorybudget.New(8 * size)
		readUpload := func(r io.Reader, interrupt func()) error {
			account := budget.OpenAccount(netip.MustParseAddr("192.0.2.1"), activeHolder(interrupt))
			defer account.Close()
			_, err := ReadAll(r, size, mib, &memorybudget.Reservation{Account: account})
			return err
		}
		for range 7 {
			r, w := io.Pipe()
			defer w.Close()
			go func() { _ = readUpload(r, func() { w.Close() }) }()
			_, _ = w.Write(make([]byte, size-1))
		}
		content := make([]byte, size)
		if err := readUpload(bytes.NewReader(content), func() {}); !errors.Is(err, ErrMemoryBudgetExceeded) {
			t.Errorf("while the other uploads are active: %v, expected ErrMemoryBudgetExceeded", err)
		}
		time.Sleep(progressTimeout + time.Millisecond)
		if err := readUpload(bytes.NewReader(content), func() {}); err != nil || budget.Stats().Evictions != 1 {
			t.Errorf("after the other uploads stalled: %v with %+v, expected one eviction", err, budget.Stats())
		}
	})
}

func TestDecompressorAllocatesNoMoreThanItReserves(t *testing.T) {
	assertBound := func(encoding string, raw []byte) {
		if !IsEncoded(encoding) {
			return
		}
		budget, account := openAccount(64 * mib)
		allocated := measureAllocatedBytes(func() {
			decompressor, err := newDecompressor(bytes.NewReader(raw), encoding, &memorybudget.Reservation{Account: account})
			if err != nil {
				t.Fatal(err)
			}
			if _, err := io.Copy(io.Discard, decompressor); err != nil {
				t.Fatal(err)
			}
		})
		if reserved := budget.Stats().Reserved; allocated > reserved {
			t.Errorf("%d bytes of %s allocated %d and reserved %d", len(raw), encoding, allocated, reserved)
		}
	}
	text := generateText(64<<10) + strings.Repeat(" ", 17*mib)
	forEachEncoding(t, text, assertBound)
	var raw bytes.Buffer
	w, err := brrr.NewWriterOptions(&raw, 2, brrr.WriterOptions{LGWin: 24})
	if err != nil {
		t.Fatal(err)
	}
	if _, err := io.WriteString(w, text); errors.Join(err, w.Close()) != nil {
		t.Fatal(err)
	}
	assertBound("br", raw.Bytes())
}

func TestDecompressionRequiresMemory(t *testing.T) {
	for _, padding := range []int{0, 2 * maxDeferredSize} {
		forEachEncoding(t, `{"pad":"`+generateText(padding)+`","n":7}`, func(encoding string, raw []byte) {
			for _, limit := range []int64{64 << 10, 64 * mib} {
				budget, account := openAccount(limit)
				expectsFailure := IsEncoded(encoding) && limit < mib
				_, _, err := Request{Raw: raw, Encoding: encoding, Account: account}.Read(nil, mib)
				if errors.Is(err, ErrMemoryBudgetExceeded) != expectsFailure {
					t.Errorf("request in %s with a budget of %d: %v", encoding, limit, err)
				}
				tap := NewTap([]Field{{"n"}}, "application/json", encoding, account)
				for chunk := range slices.Chunk(raw, 10_000) {
					_, _ = tap.Write(chunk)
				}
				if value := tap.End()[0]; tap.IsOutOfMemory() != expectsFailure || (value == "7") == expectsFailure {
					t.Errorf("response in %s with a budget of %d: value is %q, IsOutOfMemory is %t", encoding, limit, value, tap.IsOutOfMemory())
				}
				if reserved := budget.Stats().Reserved; reserved != 0 {
					t.Errorf("%s with a budget of %d: %d bytes are still reserved", encoding, limit, reserved)
				}
			}
		})
	}
}

func TestTapMemoryIsIndependentOfResponseSize(t *testing.T) {
	for name, c := range map[string]struct{ contentType, prefix, repeated, suffix string }{
		"string":         {"application/json", `{"text":"`, "x", `","usage":7}`},
		"name":           {"application/json", `{"`, "x", `":1,"usage":7}`},
		"selected value": {"application/x-ndjson", `{"usage":"`, "x", "\"}\n" + `{"usage":7}`},
		"numbers":        {"application/json", `{"embedding":[`, "0.123456,", `1],"usage":7}`},
		"array element":  {"application/json", `[{"text":"`, "x", `","usage":7}]`},
		"event":          {"text/event-stream", `data: {"text":"`, "x", `","usage":7}` + "\n\n"},
		"comment":        {"text/event-stream", `:`, "x", "\ndata: {\"usage\":7}\n\n"},
	} {
		chunk := bytes.Repeat([]byte(c.repeated), 32<<10/len(c.repeated))
		var value string
		allocated := measureAllocatedBytes(func() {
			tap := NewTap([]Field{{"usage"}}, c.contentType, "", nil)
			_, _ = io.WriteString(tap, c.prefix)
			for range 128 {
				_, _ = tap.Write(chunk)
			}
			_, _ = io.WriteString(tap, c.suffix)
			value = tap.End()[0]
		})
		if value != "7" || allocated > 4*tapSize {
			t.Errorf("%s: usage is %q after allocating %d bytes, expected 7 and about %d", name, value, allocated, tapSize)
		}
	}
}
