use proptest::prelude::*;

use super::*;
use crate::effects::{Effect, ImageState};

/// The last stage's image and effects, as if its base had no variables.
fn plan(text: &str) -> Result<(ImageState, Vec<Effect>)> {
    let recipe = parse(text, &Variables::new(), None)?;
    let mut image = ImageState::default();
    let mut effects = Vec::new();
    for step in &recipe.stages.last().unwrap().steps {
        effects.extend(step.apply(&mut image)?);
    }
    Ok((image, effects))
}

fn scripts(text: &str) -> Vec<String> {
    let effects = plan(text).unwrap().1.into_iter();
    effects
        .filter_map(|effect| if let Effect::Run(mut command) = effect { command.argv.pop() } else { None })
        .collect()
}

const CLEAN: &str = "ARG V=1\nFROM base AS one\nARG V\nENV A=\"x y\" \\\n    B=$V\nRUN echo a \\\n    b\nRUN cat <<END >f\n$A\nEND\n\
    COPY --chown=1:2 a \\\n    b /c/\nCOPY <<NOTE /\n$B\nNOTE\nCMD [\"a\", \\\n    \"b\"]\n";

#[test]
fn files_as_people_save_them_give_the_same_plan() {
    let lower_case = ["ARG", "FROM", " AS ", "ENV", "RUN", "COPY", "CMD"]
        .iter()
        .fold(CLEAN.to_owned(), |text, word| text.replace(word, &word.to_lowercase()));
    let forms = [
        ("CRLF", CLEAN.replace('\n', "\r\n")),
        ("byte-order mark", format!("\u{feff}{CLEAN}")),
        ("lower case", lower_case),
        ("comment in a continued line", CLEAN.replace("\\\n", "\\\n  # a comment \\\n\n")),
        ("space after the backslash", CLEAN.replace("\\\n", "\\ \t\n")),
        ("no last line break", CLEAN.trim_end().into()),
        ("another escape character", format!("# escape=`\n{}", CLEAN.replace('\\', "`"))),
    ];
    let expected = plan(CLEAN).unwrap();
    assert_eq!(expected.0.variables, [("A".into(), "x y".into()), ("B".into(), "1".into())].into());
    assert_eq!(expected.1.len(), 4);
    for (form, text) in forms {
        assert_eq!(plan(&text).unwrap(), expected, "{form}");
    }
}

#[test]
fn here_documents_reach_the_shell_whole() {
    let text = "FROM a\nRUN <<-END\n\tone \\\n\t# two\n\tEND\nRUN cat << 'A' >a && cat <<B\nFROM x\nA\nb\nB\n\
        RUN echo '<<X' $((1 << N)) <<<y\nRUN <<END\n#!/usr/bin/env python3\nEND\n";
    let expected = [
        "one \\\n# two\n",
        "cat << 'A' >a && cat <<B\nFROM x\nA\nb\nB\n",
        "echo '<<X' $((1 << N)) <<<y",
        "/run/berm/script",
    ];
    assert_eq!(scripts(text), expected);
}

#[test]
fn a_shell_comment_holds_no_here_document() {
    assert_eq!(scripts("FROM a\nRUN echo a # shift with 1 << 2\n"), ["echo a # shift with 1 << 2"]);
}

#[test]
fn exposed_ports_may_be_ranges_and_only_tcp_is_kept() {
    let (image, _) = plan("FROM a\nEXPOSE 8000-8002 90/TCP\nEXPOSE 80 53/udp 8001/tcp\n").unwrap();
    assert_eq!(image.config.exposed_ports, [80, 90, 8000, 8001, 8002]);
    assert!(plan("FROM a\nEXPOSE http\n").unwrap_err().to_string().contains("`http` is not a port"));
}

#[test]
fn what_would_change_the_result_is_refused_with_its_line() {
    let refused = [
        "RUN --mount=type=cache,target=/x true",
        "RUN --network=none true",
        "COPY --chmod=u+x a b",
        "COPY --parents a b",
        "COPY --exclude=*.md a b",
        "COPY --from=1 a b",
        "ADD --keep-git-dir a b",
        "ONBUILD RUN true",
        "FROM --platform=linux/arm64 b",
        "RUN cat <<NEVER",
        "COPPY a b",
    ];
    for line in refused {
        let text = format!("FROM a\nRUN cat <<END\nx\nEND\n{line}\n");
        let message = parse(&text, &Variables::new(), None).err().unwrap().message;
        assert!(message.contains("Line 5"), "{line}: {message}");
    }
}

#[test]
fn only_the_stages_that_the_target_needs_are_kept() {
    let text = "FROM a AS Tools\nFROM b AS dev\nRUN --mount=type=ssh x\nFROM c AS app\nCOPY --from=tools a b\nFROM dev\n";
    let recipe = parse(text, &[("TYPO".into(), "1".into())].into(), Some("app")).unwrap();
    assert_eq!(Vec::from_iter(recipe.stages.iter().map(|stage| stage.number)), [0, 2]);
    assert!(recipe.warnings[0].contains("TYPO"));
    assert!(parse(text, &Variables::new(), None).is_err());
}

#[test]
fn steps_and_variables_have_limits() {
    let many_steps = format!("FROM a\n{}", "RUN true\n".repeat(500));
    assert!(plan(&many_steps).unwrap_err().to_string().contains("at most 500 steps"));
    let doubling = format!("FROM a\nENV A=x\n{}", "ENV A=$A$A\n".repeat(100));
    assert!(plan(&doubling).unwrap_err().to_string().contains("over 128 KiB"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2048, ..crate::seeded() })]

    #[test]
    fn no_dockerfile_panics(text in r#"((RUN|COPY|ADD|ENV|ARG|FROM|CMD|E|#)( |<<|<<-|E|é|\\\n|\n|\t|\r|"|'|\[|\]|=|\$|--from=|--é){0,8}\n){0,5}"#) {
        plan(&format!("FROM a\n{text}")).ok();
    }
}
