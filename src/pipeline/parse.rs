//! Reads the TOML of a pipeline file. Every error names its line.

use std::{collections::BTreeMap, ops::Range};

use ledger_schema::{StageName, StagePath, body::Contract};
use serde::Deserialize;
use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer, ValueDeserializer},
};

use super::{Declaration, parse_contract, parse_timeout};
use crate::{
    error::{Error, Result},
    executor::Job,
    project::Project,
    stages::{self, command},
};

/// The keys that every kind of stage has. The rest of a table is the kind's own.
const COMMON_KEYS: [&str; 10] =
    ["kind", "in", "out", "after", "compare", "exclude", "env", "secrets", "timeout", "store"];

pub struct Source<'a> {
    pub path: &'a StagePath,
    pub text: &'a str,
}

/// A stage as the file has it, before it is ordered.
pub struct Parsed {
    pub job: Job,
    pub after: Vec<Spanned<String>>,
    pub span: Range<usize>,
    pub out_span: Range<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OutputTable {
    path: String,
    compare: Option<String>,
}

type Value<'a> = Spanned<DeValue<'a>>;

impl Source<'_> {
    pub fn line(&self, span: &Range<usize>) -> usize {
        self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1
    }

    /// Puts the file and line before an error.
    pub fn place(&self, span: &Range<usize>, error: Error) -> Error {
        error.at(format_args!("{}:{}", self.path, self.line(span)))
    }

    pub fn stages(&self, project: &Project) -> Result<Vec<Parsed>> {
        let mut document = DeTable::parse(self.text).map_err(|error| self.syntax_error(&error))?.into_inner();
        let stages = document.remove("stage");
        if let Some(key) = document.keys().next() {
            let error = Error::bad_input(format!("unknown key `{}`", key.get_ref()))
                .hint("each stage is a table named [stage.NAME]");
            return Err(self.place(&key.span(), error));
        }
        let empty = || {
            Error::bad_input("it has no stages")
                .at(self.path)
                .hint("each stage is a table named [stage.NAME]")
        };
        let stages = self.table(stages.ok_or_else(empty)?)?;
        let mut parsed = Vec::new();
        for (name, table) in stages {
            let span = name.span();
            let name =
                name.get_ref().parse::<StageName>().map_err(|error| self.place(&span, error.into()))?;
            parsed.push(self.stage(name, span, self.table(table)?, project)?);
        }
        parsed.sort_by_key(|stage| stage.span.start);
        if parsed.is_empty() { Err(empty()) } else { Ok(parsed) }
    }

    fn stage(
        &self,
        name: StageName,
        span: Range<usize>,
        mut table: DeTable<'_>,
        project: &Project,
    ) -> Result<Parsed> {
        let [kind, inputs, outputs, after, compare, exclude, env, secrets, timeout, store] =
            COMMON_KEYS.map(|key| table.remove(key));
        let key_spans: BTreeMap<_, _> =
            table.keys().map(|key| (key.get_ref().to_string(), key.span())).collect();
        let [kind_span, out_span] =
            [&kind, &outputs].map(|value| value.as_ref().map_or(span.clone(), Spanned::span));

        let kind = kind.map(|kind| self.value(kind)).transpose()?.unwrap_or_else(|| command::KIND.to_owned());
        let Some(stage) = stages::build(&kind, Deserializer::from(Spanned::new(span.clone(), table))) else {
            return Err(self.place(
                &kind_span,
                Error::bad_input(format!("unknown kind `{kind}`")).suggest(&kind, stages::KINDS),
            ));
        };
        let stage = stage.map_err(|error| self.setting_error(&error, &span))?;
        stage.validate().map_err(|invalid| {
            self.place(key_spans.get(invalid.key).unwrap_or(&span), Error::bad_input(invalid.message))
        })?;

        let contract =
            compare.map(|value| self.checked(value, parse_contract)).transpose()?.unwrap_or_default();
        let declaration = Declaration {
            inputs: self.list(inputs)?,
            outputs: items(outputs).map(|output| self.output(output, contract)).collect::<Result<_>>()?,
            exclude: self.list(exclude)?,
            variables: self.variables(env)?,
            secrets: self.list(secrets)?,
            timeout: timeout.map(|value| self.checked(value, parse_timeout)).transpose()?,
            no_store: store.map(|value| self.value::<bool>(value)).transpose()? == Some(false),
        };
        if stage.command().is_none() {
            if declaration.outputs.len() != 1 {
                return Err(self.place(
                    &out_span,
                    Error::bad_input(format!("a stage of the kind {kind} needs one path as `out`")),
                ));
            }
            if declaration.timeout.is_some() {
                return Err(self.place(
                    &span,
                    Error::bad_input("only a stage that runs a command can have a `timeout`"),
                ));
            }
        }
        let spec = declaration
            .into_spec(&kind, &*stage, project, self.path.join("..")?)
            .map_err(|error| self.place(&span, error))?;
        let job = Job { name, spec, stage, pipeline: Some(self.path.clone()), guessed_folders: Vec::new() };
        Ok(Parsed { job, after: self.list(after)?, span, out_span })
    }

    fn output(&self, output: Value<'_>, default: Contract) -> Result<(String, Contract)> {
        if !output.get_ref().is_table() {
            return Ok((self.value(output)?, default));
        }
        let span = output.span();
        let OutputTable { path, compare } = self.value(output)?;
        let contract = compare.as_deref().map(parse_contract).transpose();
        Ok((path, contract.map_err(|cause| self.place(&span, Error::bad_input(cause)))?.unwrap_or(default)))
    }

    /// A list of names, or a table of values.
    fn variables(&self, env: Option<Value<'_>>) -> Result<Vec<String>> {
        match env {
            Some(env) if env.get_ref().is_table() => {
                let set = |(name, value): (Spanned<_>, _)| {
                    Ok(format!("{}={}", name.into_inner(), self.scalar(value)?))
                };
                self.table(env)?.into_iter().map(set).collect()
            }
            names => self.list(names),
        }
    }

    fn table<'v>(&self, value: Value<'v>) -> Result<DeTable<'v>> {
        let span = value.span();
        match value.into_inner() {
            DeValue::Table(table) => Ok(table),
            other => {
                let error = Error::bad_input(format!(
                    "expected a table, found a value of the type {}",
                    other.type_str()
                ));
                Err(self.place(&span, error.hint("each stage is a table named [stage.NAME]")))
            }
        }
    }

    fn value<'v, T: Deserialize<'v>>(&self, value: Value<'v>) -> Result<T> {
        let span = value.span();
        T::deserialize(ValueDeserializer::from(value)).map_err(|error| self.setting_error(&error, &span))
    }

    /// A list, or one item that stands for a list of itself.
    fn list<'v, T: Deserialize<'v>>(&self, value: Option<Value<'v>>) -> Result<Vec<T>> {
        items(value).map(|item| self.value(item)).collect()
    }

    /// A string, or a number as it was written.
    fn scalar(&self, value: Value<'_>) -> Result<String> {
        if value.get_ref().is_integer() || value.get_ref().is_float() {
            Ok(self.text[value.span()].to_owned())
        } else {
            self.value(value)
        }
    }

    fn checked<T>(&self, value: Value<'_>, parse: impl Fn(&str) -> Result<T, String>) -> Result<T> {
        let span = value.span();
        parse(&self.scalar(value)?).map_err(|cause| self.place(&span, Error::bad_input(cause)))
    }

    fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let span = error.span().unwrap_or_default();
        let line = self.text.lines().nth(self.line(&span) - 1).unwrap_or_default();
        let hint = match line {
            _ if line.contains(['“', '”', '‘', '’', '\u{a0}']) => {
                "an editor put curly quotes or a no-break space there; retype them".to_owned()
            }
            _ => format!("that line is not valid TOML: {}", line.trim()),
        };
        self.place(&span, Error::bad_input(error.message()).hint(hint))
    }

    /// Rewords what serde says: "unknown field `a`, expected one of `b`, `c`".
    fn setting_error(&self, error: &toml::de::Error, whole: &Range<usize>) -> Error {
        let message = error.message();
        let mut quoted = message.split('`').skip(1).step_by(2);
        let reworded = match quoted.next() {
            Some(key) if message.starts_with("unknown field") => {
                Error::bad_input(format!("unknown key `{key}`")).suggest(key, quoted.chain(COMMON_KEYS))
            }
            Some("run") if message.starts_with("missing field") => {
                Error::bad_input("the stage needs a `run` or a `kind`")
            }
            Some(key) if message.starts_with("missing field") => {
                Error::bad_input(format!("the key `{key}` is missing"))
            }
            _ => Error::bad_input(message),
        };
        self.place(&error.span().unwrap_or(whole.clone()), reworded)
    }
}

fn items(value: Option<Value<'_>>) -> impl Iterator<Item = Value<'_>> {
    value.into_iter().flat_map(|value| match value.get_ref() {
        DeValue::Array(items) => items.iter().cloned().collect(),
        _ => vec![value],
    })
}
