package redisstore

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/rueidis"

	"github.com/weir/weir/internal/control/kvstore"
)

var kvScript = rueidis.NewLuaScript(readLuaFile("kvstore.lua"))

const (
	kvExtraTimeout = time.Second // added to Options.Timeout
	kvTag          = 0           // the hash tag of all tables
	kvFieldDigits  = 16          // width of the revision and of the expiry in a record
	kvCallIDLength = 12
	kvLogSuffix    = ":log"
	kvEmptyCursor  = "empty" // the cursor of a table that does not exist
)

// kvHandle lets Weir's packages reach the tables in which nodes share their status,
// overrides and bans, which no public method exposes.
type kvHandle = kvstore.Handle

// redisKV implements [kvstore.Store] with a Redis hash and a change log per table.
// kvstore.lua describes both.
type redisKV struct{ *Store }

func (kv redisKV) Put(ctx context.Context, table string, r kvstore.Record) (bool, error) {
	record := fmt.Sprintf("%0*d%0*d%s", kvFieldDigits, r.Revision, kvFieldDigits, max(r.ExpiresAt.UnixMilli(), 0), r.Value)
	reply, err := kv.runScript(ctx, table, r.Name, record, strconv.Itoa(kvstore.MaxRecords), strconv.Itoa(kvstore.MaxBytes))
	if err != nil {
		return false, err
	}
	status, err := reply.AsInt64()
	if status < 0 {
		return false, kvstore.ErrTableFull
	}
	return status == 1, err
}

func (kv redisKV) Read(ctx context.Context, table, cursor string) (kvstore.Page, error) {
	// Most polls find no change, which one HGET shows at a fraction of a script's cost.
	reply, err := kv.callRedis(ctx, kvTag, func(ctx context.Context, c rueidis.Client) rueidis.RedisResult {
		return c.Do(ctx, c.B().Hget().Key(kv.formatKey(table)).Field("").Build())
	})
	if rueidis.IsRedisNil(err) {
		return kvstore.Page{Cursor: kvEmptyCursor, Restarted: cursor != kvEmptyCursor}, nil
	} else if err != nil {
		return kvstore.Page{}, err
	}
	if version, _ := reply.ToString(); version == cursor || strings.Count(cursor, " ") == 1 && strings.HasPrefix(version, cursor+" ") {
		return kvstore.Page{Cursor: cursor}, nil
	}
	if reply, err = kv.runScript(ctx, table, cursor); err != nil {
		return kvstore.Page{}, err
	}
	return parsePage(&reply)
}

func parsePage(reply *rueidis.RedisMessage) (kvstore.Page, error) {
	const headerLength = 3
	fields, err := reply.AsStrSlice()
	if err != nil || len(fields) < headerLength || (len(fields)-headerLength)%2 != 0 {
		return kvstore.Page{}, errMalformedReply
	}
	page := kvstore.Page{Cursor: fields[0], Restarted: fields[1] == "1", HasMore: fields[2] == "1"}
	for pair := range slices.Chunk(fields[headerLength:], 2) {
		if record := pair[1]; len(record) >= 2*kvFieldDigits {
			revision, _ := strconv.ParseInt(record[:kvFieldDigits], 10, 64)
			expiresAt, _ := strconv.ParseInt(record[kvFieldDigits:2*kvFieldDigits], 10, 64)
			page.Records = append(page.Records, kvstore.Record{Name: pair[0], Revision: revision, ExpiresAt: time.UnixMilli(expiresAt), Value: []byte(record[2*kvFieldDigits:])})
		}
	}
	return page, nil
}

func (kv redisKV) formatKey(table string) string {
	return string(appendTag(nil, kv.opts.Prefix, kvTag)) + table
}

// runScript runs kvstore.lua on table, with args from ARGV[3].
func (kv redisKV) runScript(ctx context.Context, table string, args ...string) (rueidis.RedisMessage, error) {
	key := kv.formatKey(table)
	args = slices.Insert(args, 0, strconv.FormatInt(time.Now().UnixMilli(), 10), rand.Text()[:kvCallIDLength])
	return kv.callRedis(ctx, kvTag, func(ctx context.Context, c rueidis.Client) rueidis.RedisResult {
		result := kvScript.Exec(ctx, c, []string{key, key + kvLogSuffix}, args)
		if err := result.Error(); err != nil && isTryAgain(err) { // the slot is migrating
			return kvScript.Exec(ctx, c, []string{key}, args)
		}
		return result
	})
}

// callRedis runs send on the control connection, under a timeout. It fails at once if the
// batcher of tag, the hash tag of send's keys, is failing.
func (s *Store) callRedis(ctx context.Context, tag uint8, send func(context.Context, rueidis.Client) rueidis.RedisResult) (rueidis.RedisMessage, error) {
	if failure := s.batchers[int32(tag)%s.batcherCount.Load()].failure.Load(); failure != nil {
		return rueidis.RedisMessage{}, *failure
	}
	timeout := kvExtraTimeout + s.opts.Timeout
	callCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	reply, err := send(callCtx, s.client.Load().Client).ToMessage()
	if err == nil || rueidis.IsRedisNil(err) {
		return reply, err
	}
	if ctx.Err() != nil {
		return reply, ctx.Err()
	}
	s.probeAllBatchers() // an idle node has no other way to detect an outage
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("no reply from Redis within %v", timeout)
	}
	return reply, err
}
