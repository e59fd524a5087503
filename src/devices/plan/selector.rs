//! The part of a device selector that is understood without evaluating CEL.
//!
//! A *conjunct* is one of the parts that `&&` joins at the top of an expression. Those that compare the driver or an
//! attribute with a literal are understood, and any other selects every device.

use k8s_openapi::api::resource::v1::DeviceSelector;

/// Kubernetes' limits on the number of selectors in a list, and on the length of one expression.
const MOST_EXPRESSIONS: usize = 32;
const LONGEST_EXPRESSION: usize = 10 * 1024;
/// Comparisons of attributes beyond this many are left out, which bounds the cost of testing a device.
const MOST_COMPARISONS: usize = 8;

/// The value of an attribute.
#[derive(Debug, PartialEq)]
pub enum Value {
    Int(i64),
    Bool(bool),
    String(Box<str>),
    /// A version or a list, which may equal anything.
    Other,
}

#[derive(Debug, PartialEq)]
pub struct Attribute {
    /// A device's attribute without a domain is in that of its driver.
    pub domain: Option<Box<str>>,
    pub name: Box<str>,
    pub value: Value,
}

impl Attribute {
    pub fn bytes(&self) -> usize {
        let value = if let Value::String(text) = &self.value { text.len() } else { 0 };
        size_of::<Self>() + self.domain.as_deref().map_or(0, str::len) + self.name.len() + value
    }
}

/// What all the selectors of a class or a request require together.
#[derive(Debug, Default, PartialEq)]
pub struct Selector {
    pub driver: Option<Box<str>>,
    attributes: Vec<Attribute>,
    /// Something was not understood, so this may select too much.
    pub is_vague: bool,
}

impl Selector {
    pub fn of(selectors: Option<&Vec<DeviceSelector>>) -> Self {
        let mut all = Self::default();
        for selector in selectors.into_iter().flatten().take(MOST_EXPRESSIONS) {
            match &selector.cel {
                Some(cel) => all.add_expression(&cel.expression),
                None => all.is_vague = true,
            }
        }
        all
    }

    fn add_expression(&mut self, expression: &str) {
        let Some(conjuncts) = conjuncts(expression) else {
            self.is_vague = true;
            return;
        };
        for conjunct in conjuncts {
            let sides: Vec<_> = conjunct.split(|token| *token == Token::Symbol("==")).collect();
            let is_understood = match sides[..] {
                [left, right] => self.add_comparison(left, right) || self.add_comparison(right, left),
                _ => false,
            };
            self.is_vague |= !is_understood;
        }
    }

    /// Tells whether the comparison was understood.
    fn add_comparison(&mut self, field: &[Token], literal: &[Token]) -> bool {
        use Token::{Symbol, Text, Word};
        let [Word("device"), Symbol("."), field @ ..] = field else { return false };
        match (field, value_of(literal)) {
            ([Word("driver")], Some(Value::String(driver))) => *self.driver.get_or_insert(driver.clone()) == driver,
            ([Word("attributes"), Symbol("["), Text(domain), Symbol("]"), Symbol("."), Word(name)], Some(value))
                if self.attributes.len() < MOST_COMPARISONS =>
            {
                self.attributes.push(Attribute { domain: Some((*domain).into()), name: (*name).into(), value });
                true
            }
            _ => false,
        }
    }

    pub fn selects(&self, driver: &str, attributes: &[Attribute]) -> bool {
        let is_met = |wanted: &Attribute| {
            attributes.iter().any(|own| {
                own.name == wanted.name
                    && wanted.domain.as_deref() == Some(own.domain.as_deref().unwrap_or(driver))
                    && (own.value == wanted.value || own.value == Value::Other)
            })
        };
        self.driver.as_deref().is_none_or(|wanted| wanted == driver) && self.attributes.iter().all(is_met)
    }

    pub fn heap_bytes(&self) -> usize {
        self.driver.as_deref().map_or(0, str::len) + self.attributes.iter().map(Attribute::bytes).sum::<usize>()
    }
}

fn value_of(literal: &[Token]) -> Option<Value> {
    match literal {
        [Token::Text(text)] => Some(Value::String((*text).into())),
        [Token::Word("true")] => Some(Value::Bool(true)),
        [Token::Word("false")] => Some(Value::Bool(false)),
        [Token::Word(digits)] => digits.parse().ok().map(Value::Int),
        [Token::Symbol("-"), Token::Word(digits)] => digits.parse().ok().map(|number: i64| Value::Int(-number)),
        _ => None,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Token<'a> {
    /// A name or a number.
    Word(&'a str),
    /// What is between the quotes of a string without escapes.
    Text(&'a str),
    /// Anything else in quotes.
    Quoted,
    Symbol(&'a str),
}

/// The tokens of each conjunct. `None` if the expression is no conjunction, or is malformed.
fn conjuncts(expression: &str) -> Option<Vec<Vec<Token<'_>>>> {
    if expression.len() > LONGEST_EXPRESSION {
        return None;
    }
    let mut conjuncts = vec![Vec::new()];
    let mut depth = 0_usize;
    for token in tokens(expression)? {
        match token {
            Token::Symbol("(" | "[" | "{") => depth += 1,
            Token::Symbol(")" | "]" | "}") => depth = depth.checked_sub(1)?,
            Token::Symbol("||" | "?") if depth == 0 => return None,
            Token::Symbol("&&") if depth == 0 => {
                conjuncts.push(Vec::new());
                continue;
            }
            _ => {}
        }
        conjuncts.last_mut()?.push(token);
    }
    (depth == 0).then_some(conjuncts)
}

fn tokens(expression: &str) -> Option<Vec<Token<'_>>> {
    let mut tokens = Vec::new();
    let mut rest = expression.trim_start();
    while let Some(first) = rest.chars().next() {
        let starts = |options: &[&'static str]| options.iter().copied().find(|option| rest.starts_with(option));
        let word = rest.find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').unwrap_or(rest.len());
        let length;
        if rest.starts_with("//") {
            length = rest.find('\n').unwrap_or(rest.len());
        } else if let Some(quote) = starts(&["'''", "\"\"\"", "'", "\"", "`"]) {
            let is_raw = matches!(tokens.last(), Some(Token::Word(prefix)) if prefix.contains(['r', 'R']));
            let text = up_to_quote(&rest[quote.len()..], quote, is_raw)?;
            tokens.push(if quote == "`" || text.contains('\\') { Token::Quoted } else { Token::Text(text) });
            length = text.len() + 2 * quote.len();
        } else if word > 0 {
            length = word;
            tokens.push(Token::Word(&rest[..length]));
        } else {
            length = starts(&["&&", "||", "==", ".?"]).map_or(first.len_utf8(), str::len);
            tokens.push(Token::Symbol(&rest[..length]));
        }
        rest = rest[length..].trim_start();
    }
    Some(tokens)
}

/// The text before the closing quote. In a raw string, a backslash escapes nothing.
fn up_to_quote<'a>(text: &'a str, quote: &str, is_raw: bool) -> Option<&'a str> {
    let mut letters = text.char_indices();
    while let Some((index, letter)) = letters.next() {
        if text[index..].starts_with(quote) {
            return Some(&text[..index]);
        }
        if letter == '\\' && !is_raw {
            letters.next();
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_conjunct_that_is_understood_can_leave_a_device_out() {
        let attribute = |domain: Option<&str>, name: &str, value| Attribute {
            domain: domain.map(Box::from),
            name: name.into(),
            value,
        };
        let device = [
            attribute(None, "model", Value::String("T4".into())),
            attribute(None, "mig", Value::Bool(false)),
            attribute(None, "version", Value::Other),
            attribute(Some("pci.io"), "numa", Value::Int(-1)),
        ];
        let deep = format!("{}true{} && device.driver == 'nic.io'", "(".repeat(4000), ")".repeat(4000));
        let long = format!("device.driver == 'nic.io'{}", " && true".repeat(2000));
        for (expression, is_selected, is_vague) in [
            ("device.driver == 'gpu.io'", true, false),
            (r#""nic.io"==device.driver"#, false, false),
            ("device.driver == 'gpu.io' &&\n $.model == 'T4' && false == $.mig", true, false),
            ("device.driver == 'gpu.io' && $.model == \"A100\"", false, false),
            ("device.attributes['pci.io'].numa == -1", true, false),
            ("device.attributes['pci.io'].numa == 1", false, false),
            ("$.numa == -1", false, false),
            ("$.version == '1.0.0'", true, false),
            ("device.attributes['pci.io'].numa == -1.0", true, true),
            ("$.model.matches('^A') && device.driver == 'nic.io'", false, true),
            ("$.model.matches('^A') && device.driver == 'gpu.io'", true, true),
            ("$.?mig.orValue(true) && device.driver == 'nic.io'", false, true),
            ("(true || false) && device.driver == 'nic.io'", false, true),
            ("device.driver == 'nic.io' && true || true", true, true),
            ("device.driver == 'nic.io' && true ? true : true", true, true),
            ("!(true && device.driver == 'nic.io' && true)", true, true),
            ("device.driver == 'nic.io' == false", true, true),
            ("device.driver != 'gpu.io'", true, true),
            ("device.driver == 'gpu' + '.io'", true, true),
            (r"device.driver == 'gpu\x2eio'", true, true),
            (r#"'\' && device.driver == "x" && ' != ''"#, true, true),
            (r#"r'\' != ' && device.driver == "x" && ' // '"#, true, true),
            (r#"'''' && device.driver == "x" && ' ''' != ''"#, true, true),
            ("$.model != 'é||' && device.driver == 'nic.io'", false, true),
            ("device.driver == 'gpu.io' // && device.driver == 'nic.io'", true, false),
            ("device.driver == 'nic.io' && 'é", true, true),
            ("device.driver == 'nic.io' && é)", true, true),
            ("", true, true),
            (&deep, false, true),
            (&long, true, true),
        ] {
            let mut selector = Selector::default();
            selector.add_expression(&expression.replace('$', "device.attributes['gpu.io']"));
            assert_eq!(selector.selects("gpu.io", &device), is_selected, "{expression}");
            assert_eq!(selector.is_vague, is_vague, "{expression}");
        }
    }
}
