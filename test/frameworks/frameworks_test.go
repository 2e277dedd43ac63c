// Package frameworks_test tests the web framework examples in docs/library.md.
package frameworks_test

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	echov4 "github.com/labstack/echo/v4"
	"github.com/labstack/echo/v5"
	"github.com/labstack/echo/v5/middleware"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/policy"
)

type limitMiddleware = func(http.Handler) http.Handler

// Each application responds to /401 and /500 with an error, and to /200 with an empty body.
func newEchoApplication(limit limitMiddleware, outer ...echo.MiddlewareFunc) http.Handler {
	e := echo.New()
	e.Use(outer...)
	e.Use(echo.WrapMiddleware(limit))
	e.GET("/200", func(*echo.Context) error { return nil })
	e.GET("/401", func(*echo.Context) error { return echo.ErrUnauthorized })
	e.GET("/500", func(*echo.Context) error { return errors.New("failed") })
	return e
}

func newGinApplication(handlers ...gin.HandlerFunc) http.Handler {
	gin.SetMode(gin.TestMode)
	router := gin.New()
	router.Use(handlers...)
	router.GET("/200", func(*gin.Context) {})
	router.GET("/401", func(c *gin.Context) { c.Status(http.StatusUnauthorized) })
	router.GET("/500", func(c *gin.Context) { c.AbortWithStatusJSON(http.StatusInternalServerError, "failed") })
	return router
}

var applications = map[string]func(limitMiddleware) http.Handler{
	"echo": func(limit limitMiddleware) http.Handler { return newEchoApplication(limit) },
	"echo with other middleware": func(limit limitMiddleware) http.Handler {
		return newEchoApplication(limit, middleware.Gzip(), middleware.ContextTimeout(time.Minute))
	},
	"echo v4": func(limit limitMiddleware) http.Handler {
		e := echov4.New()
		e.Use(echov4.WrapMiddleware(limit))
		e.GET("/200", func(echov4.Context) error { return nil })
		e.GET("/401", func(echov4.Context) error { return echov4.ErrUnauthorized })
		e.GET("/500", func(echov4.Context) error { return errors.New("failed") })
		return e
	},
	"gin": func(limit limitMiddleware) http.Handler { return limit(newGinApplication()) },
	"gin with an adapter": func(limit limitMiddleware) http.Handler {
		return newGinApplication(func(c *gin.Context) {
			limit(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { c.Next() })).ServeHTTP(c.Writer, c.Request)
			c.Abort()
		})
	},
}

func TestCountUsesFrameworkResponseStatus(t *testing.T) {
	const text = "limits: {failures: {rate: 2/h, count: {status: 401, reset_on: 200}}, slots: {concurrent: 1}}"
	for name, newApplication := range applications {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := httptest.NewServer(newApplication(httplimit.New(testutil.Must(policy.Parse("weir.yaml", []byte(text))), testutil.Must(weir.New()))))
			defer server.Close()
			getStatus := func(path string) int {
				res, err := server.Client().Get(server.URL + path)
				if err != nil {
					t.Fatal(err)
				}
				defer res.Body.Close()
				return res.StatusCode
			}
			assertStatus := func(path string, expected int) {
				t.Helper()
				if actual := getStatus(path); actual != expected {
					t.Fatalf("%s returned %d, expected %d", path, actual, expected)
				}
			}
			assertStatus("/401", 401)
			for range 20 {
				assertStatus("/500", 500)
			}
			assertStatus("/200", 200) // reset_on clears the count of the first 401
			testutil.WaitUntil(t, "the concurrency lease to be released", func() bool { return getStatus("/500") == http.StatusInternalServerError })
			assertStatus("/401", 401)
			assertStatus("/401", 401)
			assertStatus("/200", 429)
		})
	}
}
