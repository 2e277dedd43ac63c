package httplimit_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/internal/testutil"
)

func TestQueueAdmitsUntilTimeout(t *testing.T) {
	for limit, expected := range map[string]string{"concurrent: 1": "[200 200 429]", "concurrent: {adaptive: {max: 1}}": "[200 200 503]", "rate: 1/s": "[200 200 429]"} {
		synctest.Test(t, func(t *testing.T) {
			h := newLimitedHandler(t, limit+", queue: {timeout: 1500ms}", func(http.ResponseWriter, *http.Request) { time.Sleep(time.Second) })
			var group sync.WaitGroup
			statuses := make([]int, 3)
			for i := range statuses {
				group.Go(func() { statuses[i] = sendGet(h, "/").Code })
				synctest.Wait()
			}
			group.Wait()
			testutil.AssertEqual(t, limit, fmt.Sprint(statuses), expected)
		})
	}
}

// A slowBody is empty, and ends after its duration.
type slowBody time.Duration

func (b slowBody) Read([]byte) (int, error) {
	time.Sleep(time.Duration(b))
	return 0, io.EOF
}

func TestSlowUploadsAreNotOverload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newLimitedHandler(t, "concurrent: adaptive", func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			time.Sleep(10 * time.Millisecond)
		})
		var (
			group        sync.WaitGroup
			refusedCount atomic.Int64
		)
		for i := range 1500 {
			time.Sleep(2 * time.Millisecond)
			group.Go(func() {
				body := slowBody(time.Duration(min(i/500, 1)) * time.Second)
				if recordResponse(h, httptest.NewRequest(http.MethodPost, "/", body)).Code != http.StatusOK {
					refusedCount.Add(1)
				}
			})
		}
		group.Wait()
		testutil.AssertEqual(t, "refused requests", refusedCount.Load(), 0)
	})
}
