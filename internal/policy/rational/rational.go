// Package rational provides the exact arithmetic of cost expressions.
//
// No operation rounds or overflows. An operation allocates only if a numerator or a
// denominator exceeds 62 bits, and then uses [big.Rat].
package rational

import (
	"cmp"
	"math"
	"math/big"
	"math/bits"
	"strconv"
)

// maxSmallBits bounds the magnitude of a product, so that the sum of two fits an int64.
const maxSmallBits = 62

// A Number is an immutable rational number. The zero Number is not valid.
type Number struct {
	// numerator and denominator are used if large is nil. denominator is positive, and
	// the fraction need not be in lowest terms.
	numerator, denominator int64
	large                  *big.Rat
}

// New returns numerator/denominator. denominator must be positive.
func New(numerator, denominator int64) Number {
	return Number{numerator: numerator, denominator: denominator}
}

// FromRat returns the value of r, which the caller must not modify afterwards.
func FromRat(r *big.Rat) Number {
	if r.Num().IsInt64() && r.Denom().IsInt64() {
		return New(r.Num().Int64(), r.Denom().Int64())
	}
	return Number{large: r}
}

// FromFloat returns the shortest decimal that parses to f, which must be finite. That
// is the number as written, if it had at most 15 significant digits.
func FromFloat(f float64) Number {
	if f == math.Trunc(f) && math.Abs(f) < 1<<53 {
		return New(int64(f), 1)
	}
	r, _ := new(big.Rat).SetString(strconv.FormatFloat(f, 'e', -1, 64))
	return FromRat(r)
}

func (x Number) toRat() *big.Rat {
	if x.large != nil {
		return x.large
	}
	return big.NewRat(x.numerator, x.denominator)
}

// canMultiply reports whether the magnitude of a*b is certain to fit maxSmallBits.
func canMultiply(a, b int64) bool {
	return bits.Len64(uint64(max(a, -a)))+bits.Len64(uint64(max(b, -b))) <= maxSmallBits
}

// alignDenominators returns the numerators of x and y over their least common denominator.
// ok is false if one of the three may exceed maxSmallBits.
func alignDenominators(x, y Number) (xNumerator, yNumerator, denominator int64, ok bool) {
	if x.large != nil || y.large != nil {
		return 0, 0, 0, false
	}
	divisor := x.denominator
	for remainder := y.denominator; remainder != 0; {
		divisor, remainder = remainder, divisor%remainder
	}
	xFactor, yFactor := y.denominator/divisor, x.denominator/divisor
	return x.numerator * xFactor, y.numerator * yFactor, x.denominator * xFactor,
		canMultiply(x.numerator, xFactor) && canMultiply(y.numerator, yFactor) && canMultiply(x.denominator, xFactor)
}

// Add returns x + y.
func (x Number) Add(y Number) Number {
	if xNumerator, yNumerator, denominator, ok := alignDenominators(x, y); ok {
		return New(xNumerator+yNumerator, denominator)
	}
	return FromRat(new(big.Rat).Add(x.toRat(), y.toRat()))
}

// Mul returns x × y.
func (x Number) Mul(y Number) Number {
	if x.large == nil && y.large == nil && canMultiply(x.numerator, y.numerator) && canMultiply(x.denominator, y.denominator) {
		return New(x.numerator*y.numerator, x.denominator*y.denominator)
	}
	return FromRat(new(big.Rat).Mul(x.toRat(), y.toRat()))
}

// Cmp returns -1, 0 or 1 if x is less than, equal to or greater than y.
func (x Number) Cmp(y Number) int {
	if xNumerator, yNumerator, _, ok := alignDenominators(x, y); ok {
		return cmp.Compare(xNumerator, yNumerator)
	}
	return x.toRat().Cmp(y.toRat())
}

// CeilClamped returns x rounded up, and clamped to the range 0 to [math.MaxInt64].
func (x Number) CeilClamped() int64 {
	switch {
	case x.denominator == 1:
		return max(x.numerator, 0)
	case x.large == nil && x.numerator > 0:
		return (x.numerator-1)/x.denominator + 1
	case x.large == nil || x.large.Sign() <= 0:
		return 0
	}
	one := big.NewInt(1)
	n := new(big.Int).Sub(x.large.Num(), one)
	if n.Add(n.Quo(n, x.large.Denom()), one); n.IsInt64() {
		return n.Int64()
	}
	return math.MaxInt64
}

// String returns x as a decimal, or as a fraction if its decimal does not terminate.
func (x Number) String() string {
	r := x.toRat()
	if digitCount, isExact := r.FloatPrec(); isExact {
		return r.FloatString(digitCount)
	}
	return r.String()
}
