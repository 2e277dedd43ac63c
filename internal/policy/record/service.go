package record

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// A Service is the configuration of an attribute that has a lookup_url.
type Service struct {
	// Name is the attribute's name.
	Name string
	// URL and Header may contain secrets.
	URL    string
	Header http.Header
	// TTL is how long a record or a miss is used without a new call.
	TTL time.Duration
	// Timeout bounds each call, and each request's wait for one.
	Timeout time.Duration
	// MaxCacheBytes bounds the memory of the cached records.
	MaxCacheBytes int64
}

// httpClient follows no redirect, which would send the value and Service.Header elsewhere.
var httpClient = &http.Client{
	Transport: &http.Transport{
		Proxy: http.ProxyFromEnvironment, ForceAttemptHTTP2: true, MaxResponseHeaderBytes: MaxBytes,
		MaxIdleConnsPerHost: maxConcurrentCalls, IdleConnTimeout: time.Minute,
	},
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

// fetchRecord posts value to the service. It returns an empty record for a 404.
func (s *Service) fetchRecord(value string) (Record, error) {
	ctx, cancel := context.WithTimeout(context.Background(), s.Timeout)
	defer cancel()
	status, document, err := s.postValue(ctx, value)
	switch urlErr, isURLError := errors.AsType[*url.Error](err); {
	case errors.Is(err, context.DeadlineExceeded):
		return "", fmt.Errorf("no response within the lookup_timeout of %v", s.Timeout)
	case isURLError:
		return "", urlErr.Err // omits the URL
	case err != nil:
		return "", err
	case status == http.StatusNotFound:
		return "", nil
	case status != http.StatusOK:
		return "", fmt.Errorf("status %d; expected 200 or 404", status)
	}
	return ParseJSON(strings.TrimPrefix(string(document), "\ufeff"))
}

func (s *Service) postValue(ctx context.Context, value string) (status int, document []byte, err error) {
	payload, _ := json.Marshal(map[string]string{"value": value}) // cannot fail for strings
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.URL, bytes.NewReader(payload))
	if err != nil {
		return 0, nil, err
	}
	request.Header = http.Header{
		"Content-Type": {"application/json"}, "Accept": {"application/json"}, "User-Agent": {"weir"},
		"Idempotency-Key": nil, // is not sent, but lets net/http retry if an idle connection was closed
	}
	maps.Copy(request.Header, s.Header)
	response, err := httpClient.Do(request)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	document, err = io.ReadAll(io.LimitReader(response.Body, MaxBytes+1))
	return response.StatusCode, document, err
}
