package weir_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/weir/weir"
)

func Example() {
	lim, err := weir.New(weir.TokenBucket(2, time.Minute))
	if err != nil {
		log.Fatal(err)
	}
	for range 3 {
		d, err := lim.Allow(context.Background(), "ada")
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(d.Allowed, d.Remaining, d.RetryAfter.Round(10*time.Second))
	}
	// Output:
	// true 1 0s
	// true 0 0s
	// false 0 30s
}

// Decide charges either all of the checks or none, even if their keys differ.
func ExampleLimiter_Decide() {
	perUser, _ := weir.TokenBucket(100, time.Hour).Named("per-user").Compile()
	backend, _ := weir.SlidingWindowLog(50, time.Hour).Named("backend").Compile()
	lim, _ := weir.New()

	for _, user := range []string{"ada", "bob"} {
		checks := []weir.Check{{Rule: perUser, Key: user, Cost: 30}, {Rule: backend, Cost: 30}}
		d, err := lim.Decide(context.Background(), checks)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(user, d.Allowed, "by", d.Limit, "with", checks[0].Decision().Remaining, "remaining")
	}
	// Output:
	// ada true by backend with 70 remaining
	// bob false by backend with 100 remaining
}
