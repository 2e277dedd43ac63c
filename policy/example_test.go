package policy_test

import (
	"fmt"

	"github.com/weir/weir/policy"
)

// The error for an invalid file lists every problem.
func ExampleParse() {
	_, err := policy.Parse("weir.yaml", []byte(`limits:
  api:
    rate: 100
    algorthm: fixed_window
`))
	fmt.Println(err)
	// Output:
	// weir.yaml:3: limits.api.rate: "100" is not a rate; write a number and a period, such as 100/min, or unlimited
	// weir.yaml:4: limits.api: unknown field "algorthm"; did you mean "algorithm"?
}
