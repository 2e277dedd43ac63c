package rational

import (
	"math"
	"math/big"
	"math/rand/v2"
	"testing"
)

// The operands have random bit lengths, so that results fall on both sides of maxSmallBits.
func TestArithmeticMatchesBigRat(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	generateInt := func() int64 {
		if random.IntN(10) == 0 {
			return []int64{0, 1, 1<<31 - 1, 1 << 31, 1<<62 - 1, 1 << 62, math.MaxInt64}[random.IntN(7)]
		}
		return random.Int64() >> random.IntN(64)
	}
	for range 5000 {
		actual, expected := New(1, 1), big.NewRat(1, 1)
		for range 4 {
			numerator, denominator := generateInt()*int64(1-2*random.IntN(2)), max(generateInt(), 1)
			operand, expectedOperand := New(numerator, denominator), big.NewRat(numerator, denominator)
			if order := actual.Cmp(operand); order != expected.Cmp(expectedOperand) {
				t.Fatalf("Cmp(%v, %v) is %d", actual, operand, order)
			}
			if random.IntN(2) == 0 {
				actual, expected = actual.Add(operand), expected.Add(expected, expectedOperand)
			} else {
				actual, expected = actual.Mul(operand), expected.Mul(expected, expectedOperand)
			}
			ceiling := new(big.Int).Neg(expected.Num())
			ceiling.Neg(ceiling.Div(ceiling, expected.Denom()))
			expectedCeiling := int64(math.MaxInt64)
			if ceiling.Sign() < 0 {
				expectedCeiling = 0
			} else if ceiling.IsInt64() {
				expectedCeiling = ceiling.Int64()
			}
			if actual.toRat().Cmp(expected) != 0 || actual.CeilClamped() != expectedCeiling {
				t.Fatalf("actual %v with ceiling %d, expected %v with ceiling %d", actual, actual.CeilClamped(), expected, expectedCeiling)
			}
		}
	}
}

func TestFromFloatReturnsDecimalAsWritten(t *testing.T) {
	for expected, f := range map[string]float64{"0": 0, "0.07": 0.07, "-1.1": -1.1, "999999999999.999": 999999999999.999, "0.00000000000000000001": 1e-20} {
		if actual := FromFloat(f).String(); actual != expected {
			t.Errorf("FromFloat(%v) is %s, expected %s", f, actual, expected)
		}
	}
}
