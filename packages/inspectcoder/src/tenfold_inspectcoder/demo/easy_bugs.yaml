# Written by a model for Tenfold. `code` is correct, and `bug` replaces a substring of it. The last test is hidden.
- returns: the sum of the numbers
  code: |
    def total(xs):
        s = 0
        for x in xs:
            s += x
        return s
  bug: ["s = 0", "s = 1"]
  tests: ["([1, 2]) == 3", "([]) == 0", "([4, 5, 6]) == 15"]
- returns: the product of the numbers
  code: |
    def product(xs):
        p = 1
        for x in xs:
            p *= x
        return p
  bug: ["p = 1", "p = 0"]
  tests: ["([2, 3]) == 6", "([5]) == 5", "([2, 2, 7]) == 28"]
- returns: the largest number
  code: |
    def largest(xs):
        best = xs[0]
        for x in xs:
            if x > best:
                best = x
        return best
  bug: ["x > best", "x < best"]
  tests: ["([1, 5, 2]) == 5", "([3]) == 3", "([-4, -2]) == -2"]
- returns: how many of the numbers are even
  code: |
    def count_even(xs):
        n = 0
        for x in xs:
            if x % 2 == 0:
                n += 1
        return n
  bug: ["== 0", "== 1"]
  tests: ["([2, 4, 5]) == 2", "([1]) == 0", "([0, 6, 8]) == 3"]
- returns: the mean of the numbers
  code: |
    def mean(xs):
        s = sum(xs)
        return s / len(xs)
  bug: ["s / len", "s // len"]
  tests: ["([1, 2]) == 1.5", "([4]) == 4", "([1, 4]) == 2.5"]
- returns: the factorial of n
  code: |
    def factorial(n):
        f = 1
        for i in range(1, n + 1):
            f *= i
        return f
  bug: ["1, n + 1", "1, n"]
  tests: ["(4) == 24", "(0) == 1", "(5) == 120"]
- returns: the text backwards
  code: |
    def backwards(text):
        out = ''
        for c in text:
            out = c + out
        return out
  bug: ["c + out", "out + c"]
  tests: ["('abc') == 'cba'", "('') == ''", "('xy') == 'yx'"]
- returns: the last item of the list
  code: |
    def last(xs):
        i = len(xs) - 1
        return xs[i]
  bug: ["len(xs) - 1", "len(xs)"]
  tests: ["([1, 2, 3]) == 3", "(['a']) == 'a'", "([7, 9]) == 9"]
- returns: the square of each number
  code: |
    def squares(xs):
        out = []
        for x in xs:
            out.append(x * x)
        return out
  bug: ["x * x", "x + x"]
  tests: ["([1, 3]) == [1, 9]", "([]) == []", "([4]) == [16]"]
- returns: how many vowels the text has, in either case
  code: |
    def vowels(text):
        n = 0
        for c in text.lower():
            if c in 'aeiou':
                n += 1
        return n
  bug: ["text.lower()", "text"]
  tests: ["('Apple') == 2", "('sky') == 0", "('EAU') == 3"]
- returns: the distance between two numbers
  code: |
    def distance(a, b):
        d = abs(a - b)
        return d
  bug: ["abs(a - b)", "a - b"]
  tests: ["(2, 5) == 3", "(5, 2) == 3", "(-1, 1) == 2"]
- returns: the numbers above zero
  code: |
    def positives(xs):
        out = []
        for x in xs:
            if x > 0:
                out.append(x)
        return out
  bug: ["x > 0", "x >= 0"]
  tests: ["([0, 1, -2]) == [1]", "([]) == []", "([3, 0]) == [3]"]
- returns: the smallest number
  code: |
    def smallest(xs):
        best = xs[0]
        for x in xs:
            if x < best:
                best = x
        return best
  bug: ["best = xs[0]", "best = 0"]
  tests: ["([3, 2, 8]) == 2", "([-1, 4]) == -1", "([9]) == 9"]
- returns: the sum of the numbers from 1 to n
  code: |
    def sum_to(n):
        s = 0
        for i in range(1, n + 1):
            s += i
        return s
  bug: ["s += i", "s = i"]
  tests: ["(3) == 6", "(1) == 1", "(10) == 55"]
- returns: whether the list holds the item
  code: |
    def holds(xs, item):
        for x in xs:
            if x == item:
                return True
        return False
  bug: ["x == item", "x != item"]
  tests: ["([1, 2], 3) == False", "([1], 1) == True", "([4, 4], 4) == True"]
- returns: the number of words in the text
  code: |
    def words(text):
        parts = text.split()
        return len(parts)
  bug: ["len(parts)", "len(text)"]
  tests: ["('a b c') == 3", "('') == 0", "('hello world') == 2"]
- returns: the area of a triangle
  code: |
    def area(base, height):
        a = base * height / 2
        return a
  bug: [" / 2", ""]
  tests: ["(4, 3) == 6", "(1, 1) == 0.5", "(10, 2) == 10"]
- returns: the temperature in Fahrenheit
  code: |
    def fahrenheit(celsius):
        scaled = celsius * 9 / 5
        return scaled + 32
  bug: ["+ 32", "- 32"]
  tests: ["(0) == 32", "(100) == 212", "(10) == 50"]
- returns: the numbers from largest to smallest
  code: |
    def descending(xs):
        out = sorted(xs, reverse=True)
        return out
  bug: [", reverse=True", ""]
  tests: ["([1, 3, 2]) == [3, 2, 1]", "([]) == []", "([5, 6]) == [6, 5]"]
- returns: how often each item occurs
  code: |
    def counts(xs):
        d = {}
        for x in xs:
            d[x] = d.get(x, 0) + 1
        return d
  bug: ["d.get(x, 0) + 1", "d[x] + 1"]
  tests: ["(['a', 'a']) == {'a': 2}", "([]) == {}", "([1, 2, 1]) == {1: 2, 2: 1}"]
- returns: the first n items of the list
  code: |
    def first(xs, n):
        out = xs[:n]
        return out
  bug: ["xs[:n]", "xs[n:]"]
  tests: ["([1, 2, 3], 2) == [1, 2]", "([1], 0) == []", "([4, 5], 1) == [4]"]
- returns: the longest word
  code: |
    def longest(words):
        best = ''
        for w in words:
            if len(w) > len(best):
                best = w
        return best
  bug: ["len(w) > len(best)", "w > best"]
  tests: ["(['zoo', 'apple']) == 'apple'", "(['a']) == 'a'", "(['banana', 'fig']) == 'banana'"]
- returns: the sum of the digits of n
  code: |
    def digit_sum(n):
        s = 0
        while n > 0:
            s += n % 10
            n //= 10
        return s
  bug: ["n % 10", "n"]
  tests: ["(12) == 3", "(0) == 0", "(405) == 9"]
- returns: the list without repeats, in its order
  code: |
    def unique(xs):
        out = []
        for x in xs:
            if x not in out:
                out.append(x)
        return out
  bug: ["not in", "in"]
  tests: ["([1, 1, 2]) == [1, 2]", "([]) == []", "([3, 2, 3]) == [3, 2]"]
- returns: whether n is even
  code: |
    def is_even(n):
        r = n % 2
        return r == 0
  bug: ["n % 2", "n // 2"]
  tests: ["(4) == True", "(1) == False", "(10) == True"]
- returns: the text in capital letters
  code: |
    def shout(text):
        out = text.upper()
        return out
  bug: ["upper", "lower"]
  tests: ["('hi') == 'HI'", "('') == ''", "('Ab') == 'AB'"]
- returns: base to the power of n
  code: |
    def power(base, n):
        p = 1
        for _ in range(n):
            p *= base
        return p
  bug: ["p *= base", "p += base"]
  tests: ["(2, 3) == 8", "(5, 0) == 1", "(3, 2) == 9"]
- returns: the running totals of the numbers
  code: |
    def running(xs):
        s = 0
        out = []
        for x in xs:
            s += x
            out.append(s)
        return out
  bug: ["append(s)", "append(x)"]
  tests: ["([1, 2, 3]) == [1, 3, 6]", "([]) == []", "([5, 5]) == [5, 10]"]
- returns: the number of minutes in so many hours and minutes
  code: |
    def minutes(hours, extra):
        m = hours * 60
        return m + extra
  bug: ["60", "100"]
  tests: ["(1, 5) == 65", "(0, 7) == 7", "(2, 0) == 120"]
- returns: the words joined by spaces
  code: |
    def sentence(words):
        text = ' '.join(words)
        return text
  bug: ["' '.join", "''.join"]
  tests: ["(['a', 'b']) == 'a b'", "([]) == ''", "(['to', 'be']) == 'to be'"]
- returns: the place of the item in the list, or -1
  code: |
    def find(xs, item):
        for i, x in enumerate(xs):
            if x == item:
                return i
        return -1
  bug: ["return i", "return x"]
  tests: ["([5, 6], 6) == 1", "([], 1) == -1", "([7, 8, 9], 9) == 2"]
- returns: the largest number minus the smallest
  code: |
    def spread(xs):
        high = max(xs)
        low = min(xs)
        return high - low
  bug: ["high - low", "high + low"]
  tests: ["([2, 5]) == 3", "([4]) == 0", "([1, 9, 3]) == 8"]
