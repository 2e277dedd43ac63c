package testutil

import "testing"

// AssertNoError ends the test if err is not nil.
func AssertNoError(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// AssertEqual reports a non-fatal test failure if actual differs from expected.
func AssertEqual[T comparable](tb testing.TB, description string, actual, expected T) {
	tb.Helper()
	if actual != expected {
		tb.Errorf("%s: actual %v, expected %v", description, actual, expected)
	}
}
