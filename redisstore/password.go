package redisstore

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/redis/rueidis"
)

var errPasswordUnavailable = errors.New("cannot get the Redis password")

// rueidis requests credentials for sentinels and data servers through one function, and
// passes it only the connection's remote address. A sentinel's dialer is therefore marked
// with sentinelFallbackDelay, which equals the default of net.Dialer, and its connections
// report a sentinelAddr.
const sentinelFallbackDelay = 300 * time.Millisecond

type sentinelAddr struct{ net.Addr }

func isSentinelDialer(dialer *net.Dialer) bool { return dialer.FallbackDelay == sentinelFallbackDelay }

// setPasswordFunc makes each new connection to a data server call getPassword.
func setPasswordFunc(option *rueidis.ClientOption, getPassword func() (string, error)) {
	username := option.Username
	sentinelCredentials := rueidis.AuthCredentials{Username: option.Sentinel.Username, Password: option.Sentinel.Password}
	option.Sentinel.Dialer.FallbackDelay = sentinelFallbackDelay
	option.AuthCredentialsFn = func(conn rueidis.AuthCredentialsContext) (rueidis.AuthCredentials, error) {
		if _, ok := conn.Address.(sentinelAddr); ok {
			return sentinelCredentials, nil
		}
		password, err := getPassword()
		if err != nil {
			return rueidis.AuthCredentials{}, fmt.Errorf("%w: %w", errPasswordUnavailable, err)
		}
		return rueidis.AuthCredentials{Username: username, Password: password}, nil
	}
}
