from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl import ConfigError
from asyncrl.envs import maths

# A line holds a gold answer, then after == answers that pay, then after != answers that do not.
# An indented line continues the one above.
KINDS = r"""
V_1:V_2=11:21 == 11:21 != 21:11
\frac{AB}{BC}=\frac12 == 0.5 != 2
0<f(x)<1 == (0,1) != [0,1]
\\left(\\frac{1}{5},3\\right) == (0.2,3) != (3,0.2)
\frac{1}{2^{61}} == 2^{-61} != \frac{1}{2^{60}} ;; 0
0.0000001 == 10^{-7} ;; 1e-7 ;; 1 \times 10^{-7} != 0.0000002 ;; 0
2^{2009} == 2 \cdot 2^{2008} != 2^{2009} + 1 ;; 2^{2009} + \sqrt{2}
10^{10^{10}} == 10^{ 10^{10} }
\frac{\pi}{10^{30}} == \pi \cdot 10^{-30} != \frac{2\pi}{10^{30}}
4.5e33 == 4.5 \times 10^{33} ;; 45 \cdot 10^{32} != 4.5 ;; 4.5 \times 10^{32}
\frac13 == 0.3333 ;; 0.333333 ;; 0.\overline{3} ;; 0.3333... ;; \frac{1}{3} \approx 0.33
    != 0.33 ;; 0.3334 ;; \frac{3333}{10000}
\frac{7}{6} == 1.1\overline{6} ;; 1\frac16 ;; 1 1/6 != 1.\overline{16} ;; \frac{1}{6}
\sqrt{2} == 1.414 ;; 2^{1/2} ;; sqrt(2) ;; √2 ;; \frac{2}{\sqrt2} != 1.4 ;; 1.415 ;; 2
0.6666666666666666 == \frac23 != 0.67
0.1234567 == .1234567 != 0.1234568 ;; 0.1235
1+\sqrt{2} == \sqrt{3+2\sqrt{2}} != 1-\sqrt2
6 == 2(3) ;; (2)(3) ;; 3! ;; 2\binom{3}{1} ;; 2 \times 3 = 6 ;; x = 6 ;; 06 ;; \{6\} ;; \log_2 64
    ;; \log_2(64) != 5 = 6 ;; x > 6 ;; 6x ;; 6t ;; 6i ;; 6\text{ or more}
5 == 5.0 ;; +5 ;; \mathbf{5} ;; {5} ;; 5 m ;; 5 \text{ apples} ;; 5 apples ;; 5^{\text{th}}
    != 2(3) ;; 2 3 ;; 5 \text{ or } 6 ;; 5, 6 ;; \pm 5 ;; 5 \text{ and } 6 \text{ cm} ;; 9 \approx 5
-\frac{7}{2} == -3\frac{1}{2} ;; -3.5 ;; \frac{7}{-2} != -\frac{3}{2} ;; -2.5
10,\!080 == 10080 ;; 10,080 ;; 10{,}080 ;; 10\,080 ;; \$10,080.00 != 10, 80
50 == 50\% ;; 50 \text{ percent} != 0.5 ;; 5000
0.5 == 50\% != 0.5\% ;; 50
9\% == 9 ;; 0.09 ;; 9.0\% != 0.09\% ;; 900\% ;; 900
12.5\% == 12.5 ;; \frac18 != 1.25
33\frac{1}{3}\% == 33.33\% ;; \frac13 != 33\%
5\text{ cm} == 5 ;; 5 cm ;; 5\,\mathrm{cm} ;; 5 \text{ centimeters} != 5 \text{ m} ;; 50
864 \mbox{ inches}^2 == 864 ;; 864 \text{ square inches} != 864^2
2500000 == 2.5 \text{ million} != 2.5 \text{ billion}
30^\circ == 30 ;; 30° ;; 30 \text{ degrees} ;; \frac{\pi}{6} != 30\pi ;; 30 \text{ radians} ;; 60^{\circ}
\frac12 == \sin 30^\circ ;; 1:2 ;; \cos\frac{\pi}{3} != \sin 30 ;; 2:1
(1,2) == \left( 1, 2.0 \right) ;; x=1, y=2 ;; (x,y)=(1,2) ;; 1, 2
    != (2,1) ;; [1,2] ;; \{1,2\} ;; 2, 1 ;; (1,2,3)
(3,-1,2) == \langle 3,-1,2 \rangle ;; [3,-1,2] != (-1,2,3) ;; \{3,-1,2\}
(1,200) == (1, 200) != 1200
(1,2),(3,4) == (3,4) \text{ and } (1,2) ;; \{(1,2),(3,4)\} != (1,2) ;; (2,1),(4,3)
x=1, y=2 == y=2, x=1 ;; (1,2) ;; (x,y) = (1,2) != x=2, y=1 ;; 2, 1
1,-2 == -2, 1 ;; \{1,-2\} ;; x=1 \text{ or } x=-2 ;; x_1=-2, x_2=1 != 1 ;; 1,-2,3 ;; 1, 1
\emptyset == \{\} ;; \varnothing ;; \text{no solution} != 0 ;; \{0\}
(1,3] == 1 < x \le 3 ;; x \in (1,3] ;; 3 \geq x > 1 ;; \{x \mid 1<x\le3\}
    != (1,3) ;; [1,3] ;; [1,3) ;; 1 \le x \le 3
(-\infty,0)\cup[1,\infty) == [1,+\infty) \cup (-\infty,0) ;; x<0 \text{ or } x\ge1
    != (-\infty,0)\cup(1,\infty) ;; [1,\infty)
\mathbb{R} == (-\infty, \infty) ;; \text{all real numbers} != (0,\infty)
x \ge 2 == 2 \le x ;; [2,\infty) != x > 2 ;; x \le 2 ;; 2 ;; y \ge 2
a+b>c == c<a+b ;; 2a+2b-2c>0 != a+b<c ;; a+b \ge c
x \neq 1 == \mathbb{R}\setminus\{1\} ;; (-\infty,1)\cup(1,\infty) != x = 1 ;; 1
\begin{pmatrix}1&2\\3&4\end{pmatrix} == \begin{bmatrix} 1 & 2 \\ 3 & 4.0 \end{bmatrix}
    != \begin{pmatrix}1&3\\2&4\end{pmatrix} ;; (1,2,3,4)
\begin{pmatrix} 1/2 \\ -1 \end{pmatrix} == (0.5,-1) ;; \frac12\begin{pmatrix}1\\-2\end{pmatrix}
    ;; \begin{pmatrix}\frac12\\-1\end{pmatrix} != (-1,0.5) ;; \begin{pmatrix}1/2&-1\end{pmatrix}
y = 2x + 1 == 2x - y + 1 = 0 ;; y=1+2x ;; 2x+1 != y = 2x - 1 ;; z = 2x+1
5x-7y+4=0 == -10x+14y=8 != 0 ;; 5x-7y-4=0
x^2+y^2=1 == y^2=1-x^2 != 1 ;; x^2+y^2=2
x = 5 == 5 ;; 5 = x != y = 5 ;; x = -5 ;; 2x = 10
f(x)=x^2 == x^2 ;; f(x) = x \cdot x != f(x)=2x
1 \pm \sqrt{2} == 1+\sqrt2, 1-\sqrt2 ;; x = 1 ± \sqrt2 != 1+\sqrt2
\frac{-1\pm\sqrt5}{2} == \frac{\sqrt5-1}{2}, -\frac{1+\sqrt5}{2} != \frac{1\pm\sqrt5}{2}
\{1\pm\sqrt{5},-2\} == -2, 1+\sqrt5, 1-\sqrt5 != 1\pm\sqrt5
2i == (1+i)^2 ;; \sqrt{-4} ;; 2\mathrm{i} ;; 2e^{i\pi/2} != 2 ;; -2i
x^2-1 == (x-1)(x+1) ;; x(x+0)-1 ;; x**2 - 1 != (x-1)^2 ;; y^2-1
|x| == \sqrt{x^2} != x
2\ln x == \ln(x^2) != \ln 2x
\frac{R}{r} == R/r != \frac{r}{R} ;; 1
60 == \binom42\binom52 ;; \frac{40}{2}(3) != 16
2\alpha == \alpha + \alpha != 2 ;; 2\beta
2 m == 2m != 2
\sqrt[3]{-8} == -2 != 2
a+(n-1)d == a+dn-d != a+nd
n \text{ is prime} == n\text{ is prime} != n ;; n \text{ is odd}
142.0 == 142 != \frac{4261}{30}
abc == cba != ab
\lfloor n/2 \rfloor == \left\lfloor \frac{n}{2} \right\rfloor != \lceil n/2 \rceil ;; n/2
\infty == +\infty ;; \text{infinity} != -\infty ;; \frac10
3:4 == 6:8 ;; \frac34 ;; 3 : 4 != 4:3 ;; 0:0
1:2:3 == 2:4:6 != 1:3:2 ;; \frac16
4:30 == 4:30 \text{ pm} ;; 04:30 != 2:15 ;; \frac{2}{15}
\text{4:30 p.m.} == 4:30 PM ;; 16:30 ;; 4:30 != 4:30 \text{ a.m.} ;; 2:15 \text{ p.m.}
1011_2 == 1011_{2} ;; 1011 != 1011_3 ;; 11 ;; 1101_2
1A_{16} == \text{1A}_{16} != A1_{16}
\text{(C)} == C ;; (c) ;; \textbf{(C) } 12 ;; C. 12 != B ;; C, D ;; (C) (D) ;; \text{C or D}
\textbf{(E)}\ 12 == E ;; 12 != D ;; (D) 12
\text{Evelyn} == evelyn ;; \textbf{EVELYN} != \text{Evenly} ;; \text{not Evelyn} ;; \text{Evelyn or Carla}
listen == \text{Listen} != silent
No == \text{no} ;; false != on ;; yes
""".replace("\n    ", " ")


@pytest.mark.parametrize("line", KINDS.strip().splitlines(), ids=lambda line: line.partition(" == ")[0])
def test_each_kind_of_answer(line):
    gold, _, rest = line.partition(" == ")
    right, _, wrong = rest.partition(" != ")
    expected = dict.fromkeys([gold, *right.split(" ;; ")], 1) | dict.fromkeys(
        filter(None, wrong.split(" ;; ")), 0
    )
    assert [
        each for each in expected if maths.score(rf"So $\boxed{{{each}}}$.", gold) != expected[each]
    ] == []


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        (r"\boxed{12}. That was a slip. It is \boxed{15}.", "15", "12"),
        (r"$\boxed{12}$ or maybe $\boxed{15}$", "12, 15", "15"),
        (r"$x=\boxed{1}$ and $y=\boxed{2}$", "(1, 2)", "2"),
        (r"\boxed{\frac12}, that is \boxed{0.5}", "0.5", "2"),
        (r"The final answer is 12. I hope so. No: \boxed{15}", "15", "12"),
        ("Final Answer: The largest $n$ is 34.", "34", "n"),
        (r"It is 12, so \boxed{\frac{1}{}}", None, "12"),
        (r"It is 12, so \boxed{12", None, "12"),
        (r"$\boxed 7$ after 2 steps", "7", "2"),
        ("#### 1. Count\nThere are 9.\n#### \\frac{1}{2}", "0.5", "1"),
        (r"The answer is 2\sqrt{3}.", r"\sqrt{12}", "2"),
        (r"The answer is $\frac{1}{2}$ of the 8 pears.", "0.5", "8"),
        ("**Answer:** 72 clips in 2 months", "72", "2"),
        ("The answer is:\n\\[\nx + 1\n\\]\nIt took 2 steps.", "1+x", "2"),
        ("The answer is 12 or 15.", None, "12"),
        ("The answer is 12 pears or 15 pears.", None, "12"),
        ("The answer is not 12.", None, "12"),
        ("The answer is (B).", "B", "A"),
        ("B", "B", "A"),
        ("The answer is even.", r"\text{even}", "odd"),
        ("She had $5 and now has $1,200 in all.", "1200", "5"),
        ("With 3 of them, we get $xy + 1$ in the end.", "1+xy", "1"),
        ("So 9 * 2 = 18 pears.", "18", "2"),
        ("He earns 9 hours x $2 = $18/day.", "18", "2"),
    ],
    ids=lambda value: str(value)[:32],
)
def test_the_final_answer_is_found(completion, right, wrong):
    assert right is None or maths.score(completion, right) == 1
    assert maths.score(completion, wrong) == 0


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (["$1$", "$2$"], "2, 1", "2"),
        (np.array([r"\frac12"]), "0.5", "1"),
        (True, r"\text{Yes}", "False"),
        (0, "0", ""),
        (0.1 + 0.2, "0.3", "0.31"),
        (np.float64(1e-20), "10^{-20}", "0"),
        (27.0, "27", "270"),
        ("025", "25", "250"),
        ("$1$ or $2$", "1, 2", "2"),
        (r"\$18.90", "18.9", "18"),
        ("18 square units", "18", "2"),
        ("She has 3 bags, so there are $18$ pears.", "18", "3"),
        ("He walks.\n#### north", r"\text{North}", "thorn"),
    ],
    ids=str,
)
def test_gold_answers_as_data_sets_store_them(gold, right, wrong):
    maths.reward.check({"answer": gold})
    assert [maths.score(rf"\boxed{{{each}}}", gold) for each in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    "gold", ["$$", [], {"a": 1}, float("inf"), r"\frac{1}{", r"So \boxed{}", "<think>It is 4"]
)
def test_a_gold_answer_that_cannot_be_read_is_an_error(gold):
    with pytest.raises(ConfigError, match="is not an expression, in 'answer'"):
        maths.reward.check({"answer": gold})
    with pytest.raises(ConfigError, match="is not an expression"):
        maths.score("4", gold)


def test_an_answer_that_takes_too_long_does_not_pay(monkeypatch):
    monkeypatch.setattr(maths, "_SECONDS", 1)
    assert maths.score(r"\boxed{9^{9^{9^9}}}", "4") == 0


FRACTIONS = st.builds(Fraction, st.integers(-999, 999), st.integers(1, 99))
FORMS = st.sampled_from(
    [r"\frac{P}{Q}", "P/Q", r"\dfrac{2 \cdot (P)}{2 \cdot Q}", r"\left(\tfrac{P}{Q}\right)"]
)
PLACES = st.sampled_from(
    [r"\boxed{@}", r"So $\boxed{ @ }$ in 2 ways.", "The answer is $@$.", "<answer>@</answer>"]
)
SHAPES = [
    "@",
    r"@ \times 10^{-40}",
    r"10^{40} + @",
    r"@\text{ cm}",
    r"@ \cdot \sqrt{2}",
    r"1 + @ \cdot i",
    "x^2 + @",
    "(7, @)",
    r"\{1000, @\}",
    r"[@, \infty)",
    r"x \le @",
    "y = x + @",
    r"\begin{pmatrix} 1 \\ @ \end{pmatrix}",
]


def write(shape, form, value):
    return shape.replace("@", form.replace("P", str(value.numerator)).replace("Q", str(value.denominator)))


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=10)
@given(FRACTIONS, FRACTIONS.filter(bool), FORMS, FORMS, PLACES)
def test_the_form_of_an_answer_does_not_matter_and_its_value_does(
    shape, value, change, form, gold_form, place
):
    completion = place.replace("@", write(shape, form, value))
    assert maths.score(completion, write(shape, gold_form, value)) == 1
    assert maths.score(completion, write(shape, gold_form, value + change)) == 0


@given(st.integers(1, 10**18), st.integers(-60, 60))
def test_decimals_are_exact_at_every_size(digits, power):
    assert maths.score(rf"\boxed{{{digits} \times 10^{{{power}}}}}", f"{digits}0e{power - 1}") == 1
    assert maths.score(rf"\boxed{{{digits + 1}e{power}}}", f"{digits}e{power}") == 0
    assert maths.score(rf"\boxed{{{digits}e{power + 2}}}", f"{digits}e{power}") == 0


@given(st.permutations([1, 2, 3, 4]))
def test_order_matters_in_a_tuple_and_not_in_a_set(numbers):
    text = ", ".join(map(str, numbers))
    assert maths.score(rf"\boxed{{({text})}}", "(1,2,3,4)") == (numbers == [1, 2, 3, 4])
    assert maths.score(rf"\boxed{{\{{{text}\}}}}", "1,2,3,4") == 1
